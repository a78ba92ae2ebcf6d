"""Sources in S3. Credentials and the endpoint come from AWS's usual variables and files."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache

from pyarrow import fs

from raytrain.data.sources.files import FoundFile
from raytrain.errors import DataError


@cache
def _bucket(name: str) -> fs.FileSystem:
    return fs.FileSystem.from_uri(f"s3://{name}")[0]


def locate(url: str) -> tuple[fs.FileSystem, str]:
    path = url.removeprefix("s3://")
    return _bucket(path.partition("/")[0]), path


@contextmanager
def _naming(url: str) -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise DataError(f"{url}: {error}") from None


def _found(info: fs.FileInfo) -> FoundFile:
    # A listing gives milliseconds and a HEAD request does not, so only whole seconds compare.
    return FoundFile(f"s3://{info.path}", info.size, f"{info.size}:{info.mtime_ns // 10**9}")


def find(url: str) -> FoundFile | None:
    with _naming(url):
        filesystem, path = locate(url)
        info = filesystem.get_file_info(path)
    return _found(info) if info.is_file else None


def etag(url: str) -> str:
    """Stands for the content, so that nothing is downloaded just to be hashed."""
    with _naming(url):
        filesystem, path = locate(url)
        with filesystem.open_input_file(path) as file:
            return str(file.metadata()["ETag"].decode().strip('"'))


def expand(url: str) -> Iterator[FoundFile]:
    parts = url.removeprefix("s3://").rstrip("/").split("/")
    literal = next((i for i, part in enumerate(parts) if re.search(r"[*?[]", part)), len(parts))
    with _naming(url):
        filesystem, _ = locate(url)
        listed = filesystem.get_file_info(
            fs.FileSelector("/".join(parts[:literal]), recursive=True, allow_not_found=True)
        )
    for info in listed:
        below = info.path.split("/")[literal:]
        if info.is_file and _matches(below, parts[literal:]) and not any(p.startswith(".") for p in below):
            yield _found(info)


def _matches(parts: list[str], pattern: list[str]) -> bool:
    """As a local glob does: `*` stays inside one folder, and a matched folder counts whole."""
    if not pattern:
        return True
    if pattern[0] == "**":
        return any(_matches(parts[skip:], pattern[1:]) for skip in range(len(parts)))
    is_alike = parts and (parts[0] == pattern[0] or fnmatchcase(parts[0], pattern[0]))  # as in `notes [2026]`
    return bool(is_alike) and _matches(parts[1:], pattern[1:])
