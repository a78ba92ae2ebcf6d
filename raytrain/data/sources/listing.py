"""Which files a source means, and the format of each."""

import glob
import os
import re
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath

from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.files import (
    TOKENIZED,
    FoundFile,
    data_format,
    describes_a_dataset,
    is_code,
    is_text,
    is_token_index,
)
from raytrain.errors import DataError, Problem, SpecError, dotted
from raytrain.spec import Spec
from raytrain.spec.sections.evaluation import Evaluation, Subject
from raytrain.spec.sections.reading import Format, Readable
from raytrain.spec.sections.sources import PLACEHOLDER, Source
from raytrain.spec.traits import Names, naming

MAX_FILES = 200_000
Admit = Callable[[str], None]  # raises for a path that may not be read

TOKENIZER_SUFFIXES = (".json", ".txt", ".model", ".jinja", ".tiktoken")
_STDLIB_LEFT_OUT = re.compile(
    r"(^|/)(site-packages|dist-packages|tests?|idlelib|lib2to3|encodings|pydoc_data|config-[^/]*)/|_sysconfigdata"
)


@dataclass(frozen=True)
class ListedFile:
    path: str
    size: int
    stamp: str
    format: Format


@dataclass
class Listing:
    files: list[ListedFile]
    left_out: list[str] = field(default_factory=list)

    @property
    def tokenized(self) -> bool:
        return self.files[0].format in TOKENIZED

    @property
    def note(self) -> str | None:
        if not self.left_out:
            return None
        names = ", ".join(PurePosixPath(path).name for path in self.left_out[:10])
        more = ", ..." if len(self.left_out) > 10 else ""
        return f"left out {len(self.left_out):,} files that are not its data: {names}{more}"


def companions_of(file: ListedFile) -> list[str]:
    """The file, and those beside it that say how to read it."""
    others = {
        "megatron": [f"{file.path[:-4]}.idx"],
        "datatrove": [f"{file.path}.index", f"{file.path}.metadata"],
    }
    return [file.path, *filter(find, others.get(file.format, []))]


def list_files(source: Readable, access: AccessPolicy | None = None) -> Listing:
    if isinstance(source, Source) and source.builtin:
        return _standard_library()
    path = source.location
    if "://" in path and not path.startswith("s3://"):
        raise DataError(f"{path}: only local paths and s3:// URLs can be read")
    stem = re.sub(r"\.(bin|idx)$", "", path)
    admit: Admit = partial(access.require, place=path) if access else lambda _: None
    for named_file in (path, *filter(os.path.lexists, (f"{stem}.idx", f"{stem}.bin"))):
        admit(named_file)
    # A named file comes first: without the right to list a bucket, asking for an absent key is an error.
    named = find(path)
    may_be_pair = stem != path or not named
    if may_be_pair and find(f"{stem}.idx") and (tokens := find(f"{stem}.bin")):
        listing = Listing([ListedFile(*tokens, "megatron")])
    elif may_be_pair and (find(f"{stem}.idx") or (find(f"{stem}.bin") and not source.format)):
        raise DataError(f"{stem}: tokenized data needs both the .bin and the .idx file")
    elif named:
        listing = Listing([ListedFile(*named, source.format or data_format(path) or "text")])
    else:
        listing = _choose(source, _not_excluded(source, _expand(path, admit)))
    for file in listing.files if access else ():
        for each in companions_of(file):
            admit(each)
    if not any(file.size for file in listing.files):
        raise DataError(f"{path}: the source is empty")
    return listing


def check_local_files(spec: Spec | Evaluation | Subject, access: AccessPolicy | None = None) -> None:
    """Refuse a spec whose files are missing. Remote ones are left to the cache, which may wait."""
    if access:
        access.check(spec)
        access.require_folders(spec)
    problems = []
    for setting in naming(spec, Names.DATA):
        try:
            if not setting.value.startswith("s3://"):
                list_files(setting.section, access)
        except DataError as error:
            problems.append(Problem(setting.key, f"{dotted(setting.key[:-1])}: {error}"))
    for key, name in ((each.key, each.value) for each in naming(spec, Names.TOKENIZER, Names.MODEL)):
        if name.startswith("/") and not os.path.lexists(name):
            problems.append(Problem(key, f"{dotted(key)}: {name}: no such file or folder"))
        elif name == PLACEHOLDER:
            problems.append(Problem(key, f"{dotted(key)}: {PLACEHOLDER} has yet to be filled in"))
    if problems:
        raise SpecError(problems)


def find(path: str) -> FoundFile | None:
    """The regular file at exactly this path."""
    if path.startswith("s3://"):
        from raytrain.data.sources import s3

        return s3.find(path)
    try:
        if not Path(path).is_file():
            return None
        stat = Path(path).stat()
    except OSError as error:
        raise DataError(f"{path}: {error.strerror}") from None
    shown = path.encode(errors="replace").decode()
    if shown != path:
        raise DataError(f"{shown}: the file's name is not UTF-8; rename it")
    if not os.access(path, os.R_OK):
        raise DataError(f"{path}: permission denied")
    # ctime catches an edit whose author put the old mtime back, as `rsync -t` and `cp -p` do.
    return FoundFile(
        path, stat.st_size, f"{stat.st_size}:{stat.st_mtime_ns}:{stat.st_ctime_ns}:{stat.st_ino}"
    )


def _expand(path: str, admit: Admit) -> list[FoundFile]:
    if path.startswith("s3://"):
        from raytrain.data.sources import s3

        candidates = s3.expand(path)
    else:
        candidates = filter(None, map(find, _expand_local(Path(path), admit)))
    found: dict[str, FoundFile] = {}
    for file in candidates:
        found[file.path] = file
        if len(found) > MAX_FILES:
            raise DataError(f"{path}: a source has {MAX_FILES:,} files at most; pack them into JSON Lines")
    if not found:
        is_pattern = re.search(r"[*?[]", path) or Path(path).is_dir()
        raise DataError(f"{path}: {'no file is there' if is_pattern else 'no such file or folder'}")
    return sorted(found.values())


def _expand_local(path: Path, admit: Admit) -> Iterator[str]:
    # The folders that exist are taken literally, so that `[2026]` in their names is no pattern.
    root = next(folder for folder in (path, *path.parents) if folder.is_dir())
    pattern = str(path.relative_to(root))
    for match in glob.iglob(pattern, root_dir=root, recursive=True):  # noqa: PTH207
        admit(str(root / match))
        if (root / match).is_dir():
            yield from _walk(root / match, admit)
        else:
            yield str(root / match)


def _walk(top: Path, admit: Admit) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise DataError(f"{error.filename}: {error.strerror}")

    visited = set()
    for folder, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        real = Path(folder).resolve()
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not name.startswith((".", "__MACOSX")))
        for name in folders:
            admit(str(Path(folder, name)))
        for file in (Path(folder, name) for name in names if not name.startswith(".")):
            admit(str(file))
            if file.is_symlink() and not file.exists():
                raise DataError(f"{file}: the link leads nowhere")
            yield str(file)


def _not_excluded(source: Readable, found: list[FoundFile]) -> list[FoundFile]:
    """A pattern may match a file or a folder, at any depth below the source's own folder."""
    if not source.exclude:
        return found
    root = os.path.commonprefix([source.location + "/", found[0].path]).rpartition("/")[0]  # noqa: RUF071
    patterns = [pattern.removeprefix("./").removeprefix("**/").rstrip("/") for pattern in source.exclude]
    forms = [glob.escape(pattern) for pattern in patterns] + patterns

    def is_excluded(file: FoundFile) -> bool:
        inside = f"{file.path.removeprefix(root)}/"
        return file.path in patterns or any(fnmatchcase(inside, f"*/{form}/*") for form in forms)

    kept = [file for file in found if not is_excluded(file)]
    if not kept:
        raise DataError(f"{source.location}: `exclude` leaves no file")
    return kept


def _choose(source: Readable, found: list[FoundFile]) -> Listing:
    """A folder holds more than its data. Keep the files of the kind that it is evidently about."""
    paths = {file.path for file in found}
    named_by_glob = re.search(r"[*?][^/]*\.\w+$", source.location) is not None
    has_code = any(map(is_code, paths))

    def format_of(path: str) -> Format | None:
        if path.endswith(".bin") and find(f"{path[:-4]}.idx"):
            return "megatron"
        if is_token_index(path):
            return None
        if source.format and source.format not in TOKENIZED:
            return source.format
        kind = data_format(path)
        if kind:
            return kind
        return "text" if named_by_glob or is_text(path) else None

    files = [ListedFile(*file, kind) for file in found if (kind := format_of(file.path))]
    tokenized = [file for file in files if file.format in TOKENIZED]
    if tokenized:
        files = tokenized
    elif not named_by_glob:
        proper = [file for file in files if not describes_a_dataset(file.path)]
        tables = [file for file in proper if file.format != "text"]
        if has_code and 2 * len(tables) < len(proper):
            files = [file for file in files if file.format == "text"]  # package.json is no corpus
        elif tables:
            files = proper
    if not files:
        raise DataError(f"{source.location}: no file there has a known format; set `format` on the source")
    unused = paths - {file.path for file in files}
    return Listing(files, sorted(path for path in unused if not is_token_index(path)))


def _standard_library() -> Listing:
    root = Path(sysconfig.get_path("stdlib"))
    paths = []
    for folder, folders, names in os.walk(root):
        relative = Path(folder).relative_to(root)
        folders[:] = [name for name in folders if not _STDLIB_LEFT_OUT.search(f"{relative / name}/")]
        paths += [str(Path(folder, n)) for n in names if n.endswith(".py") and not _STDLIB_LEFT_OUT.search(n)]
    return Listing([ListedFile(*found, "text") for found in filter(None, map(find, sorted(paths)))])
