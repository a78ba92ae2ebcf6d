"""The archive's files. Their paths are those that they have in a home."""

import hashlib
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import BinaryIO
from urllib.parse import quote, unquote, urlsplit

from pyarrow import fs

from raytrain.errors import BadInput, Damage, Outage
from raytrain.store.archiving import Stored
from raytrain.utils.files import make_private_folder, sync
from raytrain.utils.scratch import scratch_name

BLOCK_BYTES = 2**22


def normalised(url: str) -> str:
    """An s3:// URL or an absolute path."""
    parts = urlsplit(url)
    if parts.scheme == "s3" and "@" in url:
        raise BadInput("--archive takes no password: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY")
    if parts.scheme == "s3" and parts.netloc:
        return parts._replace(path=parts.path.rstrip("/")).geturl()
    if parts.scheme != "file" and "://" in url:
        raise BadInput(f'--archive takes a folder or s3://BUCKET/PREFIX, not "{url}"')
    return str(Path(unquote(parts.path) if parts.scheme == "file" else url).expanduser().resolve())


def stamp_of(path: Path) -> str:
    stat = path.stat()
    return f"{stat.st_size}:{stat.st_mtime_ns}"


class ObjectStore:
    _root: str

    def __init__(self, url: str) -> None:
        self.url = url
        self._is_local = not url.startswith("s3://")
        with self._reaching():
            if self._is_local:
                self._fs = fs.LocalFileSystem()
                self._root = url
            else:  # Arrow takes no spaces or accents in a URL, though keys may have them
                self._fs, self._root = fs.FileSystem.from_uri(quote(url, safe=":/?&=%+"))

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            cause = re.sub(r"\s+", " ", str(error))[:400]
            raise Outage(f"the archive {self.url} cannot be used: {cause}") from None

    def listing(self, folder: str) -> dict[str, int]:
        """The size of each file under it. An empty name is the whole archive."""
        selector = fs.FileSelector(f"{self._root}/{folder}".rstrip("/"), recursive=True, allow_not_found=True)
        with self._reaching():
            found = self._fs.get_file_info(selector)
        return {info.path.removeprefix(f"{self._root}/"): info.size for info in found if info.is_file}

    def has(self, path: str) -> bool:
        with self._reaching():
            return bool(self._fs.get_file_info(f"{self._root}/{path}").is_file)

    def put(self, path: str, content: BinaryIO) -> Stored:
        """A put that breaks off may leave part of the file, which no entry names yet."""
        target = f"{self._root}/{path}"
        digest = hashlib.sha256()
        size = 0
        written = f"{target}.partial" if self._is_local else target
        with self._reaching():
            if self._is_local:
                self._make_folders_of(path)
            with self._fs.open_output_stream(written, compression=None) as stream:
                while block := content.read(BLOCK_BYTES):
                    digest.update(block)
                    size += stream.write(block)
            if self._is_local:
                sync(Path(written))
                Path(written).replace(target)
                for folder in PurePosixPath(path).parents:
                    sync(Path(self._root, folder))
        return Stored(size, digest.hexdigest())

    def _make_folders_of(self, path: str) -> None:
        """The topmost is made for this account alone, since an archive often lies on a share."""
        folders = PurePosixPath(path).parent.parts
        if folders:
            Path(self._root, folders[0]).mkdir(mode=0o700, parents=True, exist_ok=True)
        Path(self._root, *folders).mkdir(parents=True, exist_ok=True)

    def close_to_other_accounts(self, folder: str) -> None:
        """In S3 that is for the bucket's policy, which is private at first."""
        with self._reaching():
            if self._is_local and Path(self._root, folder).is_dir():
                make_private_folder(Path(self._root, folder))

    def blocks(self, path: str) -> Iterator[bytes]:
        with self._reaching():
            try:
                stream = self._fs.open_input_stream(f"{self._root}/{path}", compression=None)
            except FileNotFoundError:
                raise Damage(f"{path} is missing from the archive") from None
        with stream:
            while True:
                with self._reaching():
                    block = stream.read(BLOCK_BYTES)
                if not block:
                    return
                yield block

    def read(self, path: str) -> bytes:
        return b"".join(self.blocks(path))

    def verify(self, path: str, stored: Stored) -> None:
        """Reads the whole file back."""
        digest = hashlib.sha256()
        for block in self.blocks(path):
            digest.update(block)
        if digest.hexdigest() != stored.sha256:
            raise Damage(f"{path} in the archive does not match its checksum")

    def get(self, path: str, stored: Stored, target: Path) -> None:
        """The target appears whole and checked, or not at all."""
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(scratch_name())
        digest = hashlib.sha256()
        try:
            with partial.open("wb") as file:
                for block in self.blocks(path):
                    digest.update(block)
                    file.write(block)
            if digest.hexdigest() != stored.sha256:
                raise Damage(f"{path} in the archive does not match its checksum")
            sync(partial)
            partial.replace(target)
        finally:
            partial.unlink(missing_ok=True)

    def remove(self, path: str) -> None:
        with self._reaching(), suppress(FileNotFoundError):
            self._fs.delete_file(f"{self._root}/{path}")
        for folder in PurePosixPath(path).parents[:-1] if self._is_local else ():
            with suppress(OSError):  # it holds more
                Path(self._root, folder).rmdir()
