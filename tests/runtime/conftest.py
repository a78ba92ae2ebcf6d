from tests.server.conftest import api, home, store, values  # noqa: F401
