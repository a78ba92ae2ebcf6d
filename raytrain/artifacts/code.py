"""A run's own code: the Python files of one folder, kept under the hash of their content."""

import hashlib
import io
import zipfile
from collections.abc import Iterator
from pathlib import Path

from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.utils.files import sync, write_atomically

CODE_FILE = "code.zip"
MAX_FILES, MAX_BYTES = 1000, 10 * 2**20


def code_files(folder: Path) -> list[Path]:
    """Its modules and its packages."""
    files, size = [], 0
    for path in _modules(folder):
        files.append(path)
        if len(files) > MAX_FILES or (size := size + path.stat().st_size) > MAX_BYTES:
            raise BadInput(
                f"{folder} has over {MAX_FILES:,} Python files or {MAX_BYTES // 2**20} MiB of them"
            )
    return files


def _modules(folder: Path) -> Iterator[Path]:
    for path in sorted(folder.iterdir()):
        if path.suffix == ".py" and path.is_file() and not path.name.startswith("."):
            yield path
        elif not path.is_symlink() and (path / "__init__.py").is_file():
            yield from _modules(path)


def keep_code(home: Home, folder: Path) -> str:
    """Returns its hash."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for path in code_files(folder):
            archive.writestr(zipfile.ZipInfo(str(path.relative_to(folder))), path.read_bytes())
    digest = hashlib.sha256(buffer.getvalue()).hexdigest()[:24]
    if not (home.code / digest / CODE_FILE).exists():
        (home.code / digest).mkdir(parents=True, exist_ok=True)
        write_atomically(home.code / digest / CODE_FILE, buffer.getvalue())
        sync(home.code)
    return digest
