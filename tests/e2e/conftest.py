import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.hub_uploads import HubForUploads
from tests.support.service import LONG, PATIENCE, Service


@pytest.fixture(scope="session")
def hub():
    with HubForUploads() as server:
        yield server


@pytest.fixture(scope="session")
def _shared_service(tmp_path_factory, hub):
    with Service(tmp_path_factory.mktemp("shared"), env=hub.env) as service:
        yield service.up("--cpus", 2, "--gpus", 0)


@pytest.fixture
def service(_shared_service):
    """Two cores, and no run that is unfinished."""
    yield _shared_service
    _shared_service.client.change_settings(min_run_seconds=30, hang_seconds=900, cache_budget_bytes=10**11)
    _shared_service.clear()


@pytest.fixture(scope="session")
def undisturbed(_shared_service):
    """The curve and the weights of the LONG run, when nothing happens to it."""
    return _shared_service.result(_shared_service.submit(*LONG))


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=1000 * PATIENCE)
    # It resolves no name, so that its own background services reach nothing.
    # lab.test leads to loopback too, but the browser takes it for another host.
    rules = "MAP lab.test 127.0.0.1, MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    options = ["--disable-gpu", "--disable-quic", f"--host-resolver-rules={rules}"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)
