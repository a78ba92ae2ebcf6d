"""Which modules of a folder its factories import. The code is only parsed, never run."""

import ast
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath

_IMPORTS_BY_NAME = ("import_module", "__import__")
_LISTS_A_PACKAGE = ("iter_modules", "walk_packages")
_PACKAGE_FILE = "__init__.py"


@dataclass(frozen=True)
class ImportSelection:
    imported: list[str]
    left_out: list[str]
    unresolved: list[str]  # FILE:LINE of each import whose module could not be told


def select_modules(
    sources: Mapping[str, bytes], roots: Iterable[str], options: object = None
) -> ImportSelection:
    """`sources` has each file by its relative path, and `roots` the files to begin with.

    An import of a computed name is taken to mean the modules that the code's strings or `options` name.
    """
    files_by_module = {_module_of(file): file for file in sorted(sources, key=_is_package)}
    scans: dict[str, _Scan] = {}
    wanted = [_module_of(file) for file in roots]
    guessed: set[str] = set()
    while wanted:
        for module in _with_packages(wanted.pop()):
            file = files_by_module.get(module)
            if file and file not in scans:
                scans[file] = _Scan(file, sources[file], files_by_module)
                wanted += scans[file].modules
        if not wanted and any(scan.computed for scan in scans.values()):
            texts = [*_texts_in(options), *(text for scan in scans.values() for text in scan.texts)]
            wanted = [module for module in _named_in(texts, files_by_module) if module not in guessed]
            guessed.update(wanted)
    unresolved = [] if guessed else [place for scan in scans.values() for place in scan.computed]
    return ImportSelection(sorted(scans), sorted(sources.keys() - scans.keys()), unresolved)


def modules_imported_by(file: str, source: bytes) -> list[str]:
    """The dotted names in one file's imports. `file` is its path below the folder on Python's path."""
    return _Scan(file, source, known=()).modules


class _Scan:
    """What one file imports, at any depth of its functions."""

    def __init__(self, file: str, source: bytes, known: Iterable[str]) -> None:
        self.modules: list[str] = []
        self.texts: list[str] = []
        self.computed: list[str] = []
        self._file = file
        self._package = PurePosixPath(file).parent.parts
        self._known = known
        try:
            tree = ast.parse(source)
        except (SyntaxError, ValueError, RecursionError):
            return  # Python cannot import it either, and says why when the run starts.
        for node in ast.walk(tree):
            self._visit(node)

    def _visit(self, node: ast.AST) -> None:
        match node:
            case ast.Import(names=names):
                self.modules += [alias.name for alias in names]
            case ast.ImportFrom(module=module, names=names, level=level):
                parent = self._absolute(module or "", level)
                self.modules += [f"{parent}.{alias.name}" for alias in names]
            case ast.Assign(
                targets=[ast.Name(id="__all__")], value=ast.List(elts=all_) | ast.Tuple(elts=all_)
            ):
                # `from package import *` imports the submodules that are listed here.
                listed = [each.value for each in all_ if isinstance(each, ast.Constant)]
                self.modules += [self._absolute(str(name), 1) for name in listed if self._package]
            case ast.Call(func=ast.Name(id=function) | ast.Attribute(attr=function)):
                self._visit_call(function, node)
            case ast.Constant(value=str(text)):
                self.texts.append(text)

    def _visit_call(self, function: str, call: ast.Call) -> None:
        if function in _LISTS_A_PACKAGE and self._package:
            prefix = ".".join(self._package) + "."
            self.modules += [module for module in self._known if module.startswith(prefix)]
        elif function in (*_IMPORTS_BY_NAME, *_LISTS_A_PACKAGE):
            match call.args:
                case [ast.Constant(value=str(name)), *_]:
                    bare = name.lstrip(".")
                    self.modules.append(self._absolute(bare, len(name) - len(bare)))
                case _:
                    self.computed.append(f"{self._file}:{call.lineno}")

    def _absolute(self, name: str, level: int) -> str:
        """`level` counts the dots of a relative import."""
        above = self._package[: len(self._package) - level + 1] if level else ()
        return ".".join(filter(None, (*above, name)))


def _is_package(file: str) -> bool:
    return PurePosixPath(file).name == _PACKAGE_FILE


def _module_of(file: str) -> str:
    return file.removesuffix(f"/{_PACKAGE_FILE}").removesuffix(".py").replace("/", ".")


def _with_packages(module: str) -> list[str]:
    """Importing `a.b.c` runs `a` and `a.b` first."""
    parts = module.split(".")
    return [".".join(parts[:count]) for count in range(1, len(parts) + 1)]


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(inner)


def _named_in(texts: Iterable[str], modules: Iterable[str]) -> list[str]:
    """A text may be a module's whole name, its last part, or begin with it, as `blocks.moe:Block` does."""
    names = {name for text in texts for name in _with_packages(text.partition(":")[0].strip("."))}
    return [module for module in modules if module in names or module.rpartition(".")[2] in names]
