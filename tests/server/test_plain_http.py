"""Where a token may go. A proxy on loopback stands for the network, and notes what reaches it."""

import fcntl
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from raytrain import BadInput, Client, RaytrainError
from raytrain.client.destination import save_login
from raytrain.home import Service

ELSEWHERE = "http://lab.invalid:8400"


@pytest.fixture
def network(monkeypatch):
    class Listener(BaseHTTPRequestHandler):
        def do_GET(self):
            server.seen.append((self.path.partition("/api")[0], self.headers["Authorization"]))
            self.send_response(307)
            self.send_header("Location", f"{ELSEWHERE}/api/v1/usage")
            self.end_headers()

        do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Listener) as server:
        server.seen = []
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{server.server_port}")
        yield server
        server.shutdown()


def ask(*arguments, **options):
    with pytest.raises(RaytrainError) as raised:
        Client(*arguments, **options).usage()
    return str(raised.value)


@pytest.mark.parametrize("way", ["arguments", "environment", "login", "machine"])
def test_a_token_is_not_sent_over_plain_http_to_another_host(way, network, home, monkeypatch, tmp_path):
    if way == "login":
        save_login(home, ELSEWHERE, "secret")
    elif way == "environment":
        monkeypatch.setenv("RAYTRAIN_URL", ELSEWHERE)
        monkeypatch.setenv("RAYTRAIN_TOKEN", "secret")
    elif way == "machine":
        (tmp_path / "raytrain").mkdir()
        (tmp_path / "raytrain/service.toml").write_text(f'url = "{ELSEWHERE}"')
        monkeypatch.setenv("XDG_CONFIG_DIRS", str(tmp_path))
        monkeypatch.setenv("RAYTRAIN_TOKEN", "secret")
    error = ask(ELSEWHERE, "secret") if way == "arguments" else ask()
    assert network.seen == []
    assert f"raytrain login --allow-http {ELSEWHERE}" in error


@pytest.mark.parametrize("host", ["127.0.0.1.invalid", "localhost.invalid", "localhost@lab.invalid"])
def test_a_name_that_looks_like_loopback_is_another_host(network, host):
    assert "nothing was sent" in ask(f"HTTP://{host}", "secret")
    assert network.seen == []


@pytest.mark.parametrize("way", ["argument", "environment", "login"])
def test_the_user_can_allow_plain_http(way, network, home, monkeypatch):
    if way == "environment":
        monkeypatch.setenv("RAYTRAIN_ALLOW_HTTP", "1")
    elif way == "login":
        save_login(home, ELSEWHERE, "secret", allow_http=True)
    ask(ELSEWHERE, "secret", allow_http=way == "argument")
    assert network.seen == [(ELSEWHERE, "Bearer secret")]


def test_a_logins_choice_holds_for_its_service_alone(network, home):
    save_login(home, ELSEWHERE, "secret", allow_http=True)
    ask("http://other.invalid", "secret")
    assert network.seen == []


def test_without_a_token_it_reads_but_sends_no_body(network):
    ask(ELSEWHERE)
    with pytest.raises(BadInput, match="nothing was sent"):
        Client(ELSEWHERE).change_settings(webhook="https://hooks.invalid/secret")
    assert [url for url, _ in network.seen] == [ELSEWHERE]


def test_loopback_goes_through_no_proxy_and_follows_no_redirect(network):
    assert "answered 307" in ask(f"http://127.0.0.1:{network.server_port}", "secret")
    assert network.seen == [("", "Bearer secret")]


def test_a_homes_own_service_is_no_other_host(home):
    home.note_service(Service(ELSEWHERE, 1, "mark", str(home.root), {}))
    with home.service_lock.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert Client().token == home.token
