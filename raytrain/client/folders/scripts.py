"""Finds the scripts that a command line names, and the modules that those import. Nothing is run."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from pathlib import Path

from raytrain.artifacts.imports import modules_imported_by

SCRIPT_SUFFIXES = (".py", ".sh", ".ipynb", ".jl", ".R")
CONFIG_SUFFIXES = (".yaml", ".yml", ".toml", ".gin")
MAX_SCRIPTS = 1000
_WORD = re.compile(r"[\w./+@-]+")


def named_files(arguments: Sequence[str], folder: Path) -> list[Path]:
    """Also those in `--config=FILE`, in a line for a shell, and after `python -m`. They may not exist."""
    words = [word for argument in arguments for word in _WORD.findall(argument)]
    names = [name for name in (*arguments, *words) if name.endswith((*SCRIPT_SUFFIXES, *CONFIG_SUFFIXES))]
    for flag, module in pairwise(words):
        if flag == "-m":
            names += [*_files_of(module), *_files_of(f"{module}.__main__")]
    return [Path(os.path.normpath(folder / name)) for name in dict.fromkeys(names)]


def with_imports(
    named: Sequence[Path], folder: Path, root: Path, read: Callable[[Path], bytes | None]
) -> dict[Path, bytes]:
    """`read` gives None for a file that is missing or out of bounds. `root` is the project's top folder."""
    found: dict[Path, bytes] = {}
    # Each file comes with the folder on Python's path that it was found in.
    pending = [(path, _package_root(path)) for path in named]
    import_roots = [folder, root, root / "src"]
    while pending and len(found) < MAX_SCRIPTS:
        path, base = pending.pop(0)
        content = None if path in found else read(path)
        if content is None:
            continue
        found[path] = content
        if path.suffix == ".sh":
            called = named_files([content.decode(errors="replace")], folder)
            pending += [(each, _package_root(each)) for each in called]
        elif path.suffix == ".py":
            modules = modules_imported_by(str(path.relative_to(base)), content)
            names = dict.fromkeys(name for module in modules for name in _files_of(module))
            for place in dict.fromkeys([base, path.parent, *import_roots]):
                pending += [(place / name, place) for name in names]
    return found


def _package_root(script: Path) -> Path:
    return next((each for each in script.parents if not os.path.isfile(each / "__init__.py")), script.parent)  # noqa: PTH113


def _files_of(module: str) -> Iterator[str]:
    """Importing `a.b` runs the package `a` first."""
    parts = [part for part in module.split(".") if part]
    for count in range(1, len(parts) + 1):
        stem = "/".join(parts[:count])
        yield f"{stem}.py"
        yield f"{stem}/__init__.py"
