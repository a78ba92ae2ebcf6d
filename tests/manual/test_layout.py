"""What import-linter's layers leave open: circles inside a package, and packages that grow into bags."""

from collections import Counter
from graphlib import TopologicalSorter

import grimp
import pytest

MOST_MODULES = 20


@pytest.fixture(scope="module")
def graph():
    return grimp.build_graph("raytrain", "raytrain_cli", exclude_type_checking_imports=True, cache_dir=None)


def test_no_modules_import_each_other(graph):
    imports = {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}
    assert set(TopologicalSorter(imports).static_order()) == graph.modules


def test_no_package_has_too_many_modules_side_by_side(graph):
    sizes = Counter(module.rpartition(".")[0] for module in graph.modules if not graph.find_children(module))
    assert {package: size for package, size in sizes.items() if size > MOST_MODULES} == {}
