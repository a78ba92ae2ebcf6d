"""The page's files, with the libraries that hatch_build.py fetched."""

import json
import posixpath
import re
from pathlib import Path

import pytest

from raytrain.server.routes import page

ROOT = Path(__file__).parents[2]
PACKAGE = json.loads((ROOT / "package.json").read_text())
IMPORTED_PATH = re.compile(r'^(?:import|export) ?[{*\w][^;=]*?from ?"([^"]+)"', re.MULTILINE)


def test_every_module_imports_only_files_that_the_service_has():
    modules = {name for name in page.FILES if name.endswith(".js") and "/bundle-" not in name}
    imported = set()
    for name in modules:
        for path in IMPORTED_PATH.findall(page.FILES[name].decode()):
            assert path.startswith("."), f"a browser cannot resolve {path} in {name}"
            imported.add(posixpath.normpath(posixpath.join(posixpath.dirname(name), path)))
    assert imported == modules - {"main.js"}


@pytest.mark.parametrize("library", sorted(set(PACKAGE["dependencies"]) - {"esbuild"}))
def test_a_library_is_served_with_its_licence(nobody, library):
    vendor = f"http://test/{page.FOLDER}/vendor"
    assert nobody.get(f"{vendor}/{library}.js").headers["content-type"].startswith("text/javascript")
    assert "Copyright" in nobody.get(f"{vendor}/{library}.LICENSE.txt").text


def test_the_page_is_served_as_one_bundle(nobody):
    assert "/vendor/bundle-" in nobody.get("http://test/").text, "`make install` bundles an edited page"


def test_a_checkout_without_the_libraries_says_how_to_get_them(nobody, monkeypatch):
    monkeypatch.delitem(page.FILES, "vendor/preact.js")
    answer = nobody.get("http://test/")
    assert answer.status_code == 503
    assert "pip install -e ." in answer.text


def test_the_lock_file_pins_every_package_by_its_hash_and_names_no_registry():
    packages = json.loads((ROOT / "package-lock.json").read_text())["packages"]
    assert packages.pop("")["dependencies"] == PACKAGE["dependencies"]
    for name, entry in packages.items():
        assert "integrity" in entry, name
        assert "resolved" not in entry, name


def test_the_image_gets_what_the_build_hook_reads():
    patterns = (ROOT / ".dockerignore").read_text().splitlines()
    assert {"!hatch_build.py", "!package.json", "!package-lock.json"} <= set(patterns)
