"""A file on a disk or in S3, and what its name says about its content."""

import re
from pathlib import PurePosixPath
from typing import NamedTuple

from raytrain.spec.sections.reading import Format

COMPRESSIONS = {".gz": "gzip", ".gzip": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2"}
TOKENIZED: tuple[Format, ...] = ("megatron", "datatrove")
_DATA_FORMATS: dict[str, Format] = {
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".json": "json",
    ".csv": "csv",
    ".tsv": "tsv",
    ".tab": "tsv",
    ".parquet": "parquet",
    ".pq": "parquet",
    ".arrow": "arrow",
    ".feather": "arrow",
    ".ds": "datatrove",
}
_PROSE = r"|\.(txt|text|raw|md|markdown|mdx|rst|tex|org|adoc|html?|xml|srt|log|train|valid|test|tokens)"
_CODE = (
    r"\.(py|pyi|c|h|cc|cpp|hpp|cu|rs|go|java|kt|scala|cs|js|jsx|ts|tsx|css|rb|php|pl|lua|r|jl|hs|ml|"
    r"swift|sh|sql|ya?ml|toml|lean|zig|exs?|erl|clj|lisp|f90|dart|vue|asm|v)"
)
_DESCRIPTION = re.compile(
    r"(readme|licen[cs]e)(\..*)?|dataset_(infos?|dict)\.json|state\.json|_success|_(common_)?metadata",
    re.IGNORECASE,
)


class FoundFile(NamedTuple):
    path: str
    size: int
    stamp: str  # differs whenever the content may have changed


class Block(NamedTuple):
    """One of the equal parts into which a large file is divided, to be read in any order."""

    number: int
    total: int
    is_read_first: bool = True  # of its file's blocks

    def part_of(self, length: int) -> range:
        return range(length * self.number // self.total, length * (self.number + 1) // self.total)


WHOLE_FILE = Block(0, 1)


def compression_of(path: str) -> str | None:
    return COMPRESSIONS.get(PurePosixPath(path).suffix.lower())


def _extension(path: str) -> str:
    name = PurePosixPath(path.lower())
    return PurePosixPath(name.stem).suffix if name.suffix in COMPRESSIONS else name.suffix


def data_format(path: str) -> Format | None:
    return _DATA_FORMATS.get(_extension(path))


def is_code(path: str) -> bool:
    return re.fullmatch(_CODE, _extension(path)) is not None


def is_text(path: str) -> bool:
    return is_code(path) or re.fullmatch(_PROSE, _extension(path)) is not None


def describes_a_dataset(path: str) -> bool:
    return _DESCRIPTION.fullmatch(PurePosixPath(path).name) is not None


def is_token_index(path: str) -> bool:
    return re.search(r"\.(idx|ds\.\w+)$", path) is not None
