"""A run's own code: the Python files of one folder, kept under the hash of their content."""

import hashlib
import io
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from raytrain.artifacts.imports import ImportSelection, select_modules
from raytrain.errors import BadInput, SpecError
from raytrain.home import Home
from raytrain.spec import Spec
from raytrain.utils.files import sync, write_atomically

CODE_FILE = "code.zip"
MAX_FILES = 1000
MAX_BYTES = 10 * 2**20


def code_files(folder: Path) -> list[Path]:
    """Its modules and its packages."""
    files = []
    size = 0
    for path in _modules(folder):
        files.append(path)
        size += path.stat().st_size
        if len(files) > MAX_FILES or size > MAX_BYTES:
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


def sources_in(folder: Path) -> dict[str, bytes]:
    return {str(path.relative_to(folder)): path.read_bytes() for path in code_files(folder)}


def imported_by(spec: Spec, sources: Mapping[str, bytes], also: Iterable[str] = ()) -> ImportSelection:
    """The modules that the spec's own functions need, with the files in `also` and what those need."""
    return modules_of(spec, sources, [each.reference for each in spec.own_functions.values()], also)


def modules_of(
    spec: Spec, sources: Mapping[str, bytes], references: Iterable[str], also: Iterable[str] = ()
) -> ImportSelection:
    """The same for some of its functions."""
    roots = [Path(reference.rpartition(":")[0]).name for reference in references]
    return select_modules(sources, [*roots, *also], [each.options for each in spec.own_functions.values()])


def transform_modules(spec: Spec, sources: Mapping[str, bytes] | None = None) -> dict[str, bytes]:
    """Only these are part of the cache's key, so an edit to a patch tokenizes nothing again.

    Without `sources`, they are read from the folder that the spec names.
    """
    if not spec.data.transform:
        return {}
    if sources is None:
        file = Path(spec.data.transform.rpartition(":")[0])
        if not file.is_file():
            raise SpecError.at(("data", "transform"), f"{file}: no such file")
        sources = sources_in(file.parent)
    modules = modules_of(spec, sources, [spec.data.transform])
    return {name: sources[name] for name in (sorted(sources) if modules.unresolved else modules.imported)}


def zipped(sources: Mapping[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, source in sources.items():
            archive.writestr(zipfile.ZipInfo(name), source)
    return buffer.getvalue()


def unzipped(file: Path | BinaryIO) -> dict[str, bytes]:
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


def keep_code(home: Home, sources: Mapping[str, bytes]) -> str:
    """Returns its hash."""
    content = zipped(sources)
    digest = hashlib.sha256(content).hexdigest()[:24]
    if not (home.code / digest / CODE_FILE).exists():
        (home.code / digest).mkdir(parents=True, exist_ok=True)
        write_atomically(home.code / digest / CODE_FILE, content)
        sync(home.code)
    return digest
