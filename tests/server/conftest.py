import functools
import sys

import fastapi.dependencies.utils
import fastapi.routing
import pytest
from fastapi.testclient import TestClient

from raytrain.archive.restoring import connect
from raytrain.archive.sending import Sender
from raytrain.home import Home
from raytrain.server.app import create_app
from raytrain.store import Store
from raytrain.types.status import ClusterView, MachineType
from raytrain_cli.main import run as main
from tests.support.samples import tiny_values, write_corpus


def _remembering(function):
    cached = functools.lru_cache(maxsize=None, typed=True)(function)

    def call(**given):
        arguments = {name: frozenset(each) if isinstance(each, set) else each for name, each in given.items()}
        try:
            hash(tuple(arguments.values()))
        except TypeError:
            return function(**arguments)
        return cached(**arguments)

    return call


# Each test has an app of its own. Most of making one goes into the schemas of its answers and parameters.
fastapi.routing.create_model_field = functools.cache(fastapi.routing.create_model_field)
fastapi.dependencies.utils.analyze_param = _remembering(fastapi.dependencies.utils.analyze_param)


@pytest.fixture
def home():
    home = Home.default()
    home.create()
    return home


@pytest.fixture
def store(home):
    store = Store(home.store_file)
    store.cluster.set_view(ClusterView(machine_types=[MachineType(4, 0, None, None, 1)]))
    return store


@pytest.fixture
def api(home, store):
    return TestClient(
        create_app(home), "http://test/api/v1", headers={"Authorization": f"Bearer {home.token}"}
    )


@pytest.fixture
def values(tmp_path):
    return tiny_values(write_corpus(tmp_path / "corpus.txt", 10))


@pytest.fixture
def as_user(api):
    """A client for a new account."""

    def sign_up(name, role="member"):
        token = api.post("/users", json={"name": name, "role": role}).json()["tokens"][0]["value"]
        return TestClient(api.app, "http://test/api/v1", headers={"Authorization": f"Bearer {token}"})

    return sign_up


@pytest.fixture
def nobody(api):
    return TestClient(api.app, "http://test/api/v1")


@pytest.fixture
def upload():
    """Sends files, by name, and gives their folder."""

    def send(client, files):
        digests = {
            name: client.post("/uploads", content=text).json()["sha256"] for name, text in files.items()
        }
        return client.post("/uploads/bundles", json={"files": digests}).json()["folder"]

    return send


@pytest.fixture
def cli(monkeypatch, capsys):
    def run(*arguments, code=0):
        monkeypatch.setattr(sys, "argv", ["raytrain", *map(str, arguments)])
        with pytest.raises(SystemExit) as ending:
            main()
        assert ending.value.code == code
        return capsys.readouterr()

    return run


@pytest.fixture
def archive(tmp_path, home, store):
    connect(home, str(tmp_path / "archive"))
    return tmp_path / "archive"


@pytest.fixture
def send(home, store, archive):
    store.cluster.set_stopping(True)  # so that no entry waits for its turn
    return Sender(home, store, str(archive)).send_all_that_is_due


@pytest.fixture
def restore(tmp_path_factory, archive):
    def into_an_empty_home(source=archive):
        (home := Home(tmp_path_factory.mktemp("home"))).create()
        connect(home, str(source))
        api = TestClient(
            create_app(home), "http://test/api/v1", headers={"Authorization": f"Bearer {home.token}"}
        )
        return home, Store(home.store_file), api

    return into_an_empty_home


@pytest.fixture
def submit(api, values):
    return lambda **more: api.post("/runs", json={"spec": values | more}).json()["id"]
