"""Which modules a factory imports."""

import pytest

from raytrain.artifacts.imports import select_modules

OTHERS = {
    "a.py": "",
    "circle.py": "import model",
    "secrets.py": "",
    "pkg/__init__.py": "__all__ = ['listed']",
    "pkg/listed.py": "",
    "pkg/b.py": "",
    "pkg/deep/__init__.py": "",
    "pkg/deep/c.py": "from ..b import thing",
    "zoo/__init__.py": "import pkgutil\nfor each in pkgutil.iter_modules(__path__): ...",
    "zoo/one.py": "",
}
PKG = "pkg/__init__.py pkg/listed.py"


@pytest.mark.parametrize(
    ("source", "imported"),
    [
        ("import torch, os.path  # import secrets\nprint('secrets')", ""),
        ("def build():\n    try:\n        import a as b\n    except ImportError: ...", "a.py"),
        ("import circle", "circle.py"),
        ("from pkg import *", PKG),
        ("from pkg import b, no_module", f"{PKG} pkg/b.py"),
        ("import pkg.deep.c", f"{PKG} pkg/b.py pkg/deep/__init__.py pkg/deep/c.py"),
        ("import importlib\nimportlib.import_module('a')", "a.py"),
        ("__import__(name)\nKINDS = {'first': 'a'}", "a.py pkg/b.py " + PKG),
        ("def build(kind): import_module(f'pkg.{kind}')", f"{PKG} pkg/b.py"),
        ("import zoo", "zoo/__init__.py zoo/one.py"),
        ("import (", ""),
    ],
)
def test_imports_are_followed_in_each_of_their_forms(source, imported):
    sources = {name: text.encode() for name, text in (OTHERS | {"model.py": source}).items()}
    selection = select_modules(sources, ["model.py"], {"kind": "b"})
    assert set(selection.imported) == {"model.py", *imported.split()}
    assert set(selection.left_out) == sources.keys() - set(selection.imported)
    assert not selection.unresolved
