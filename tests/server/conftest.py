import pytest
from fastapi.testclient import TestClient

from raytrain.home import Home
from raytrain.server.app import create_app
from raytrain.status import ClusterView, NodeShape
from raytrain.store import Store
from tests.support.samples import tiny_values, write_corpus


@pytest.fixture
def home():
    home = Home.default()
    home.create()
    return home


@pytest.fixture
def store(home):
    store = Store(home.store_file)
    store.cluster.set_view(ClusterView(shapes=[NodeShape(4, 0, None, None, 1)]))
    return store


@pytest.fixture
def api(home, store):
    return TestClient(
        create_app(home), "http://test/api/v1", headers={"Authorization": f"Bearer {home.token}"}
    )


@pytest.fixture
def values(tmp_path):
    return tiny_values(write_corpus(tmp_path / "corpus.txt", 10))
