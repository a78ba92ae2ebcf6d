from tests.server.conftest import api, as_user, home, store, upload, values  # noqa: F401
