"""The real API on loopback, behind a relay that can lose an answer or change what passes."""

import socket
import threading
from contextlib import contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import uvicorn

from raytrain.server.app import create_app


@contextmanager
def served(home):
    """Gives the port."""
    server = uvicorn.Server(uvicorn.Config(create_app(home), log_level="critical", lifespan="off", ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=[[listener]], daemon=True)
        thread.start()
        try:
            yield listener.getsockname()[1]
        finally:
            server.should_exit = True
            thread.join()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        relay = self.server
        relay.seen.append(f"{self.command} {self.path.partition('?')[0].removeprefix('/api/v1')}")
        connection = HTTPConnection("127.0.0.1", relay.target)
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        connection.request(self.command, self.path, body, dict(self.headers))
        answer = connection.getresponse()
        headers, content = relay.change({k.lower(): v for k, v in answer.getheaders()}, answer.read())
        if self.command != "GET" and relay.on_loss:
            on_loss, relay.on_loss = relay.on_loss, None
            on_loss()
            return
        self.send_response_only(answer.status)
        for name in headers.keys() - {"content-length", "transfer-encoding"}:
            self.send_header(name, headers[name])
        self.end_headers()
        with suppress(OSError):
            self.wfile.write(content)

    do_POST = do_PUT = do_PATCH = do_DELETE = do_GET


class Relay(ThreadingHTTPServer):
    def __init__(self, target):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target = target
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.seen = []
        self.on_loss = None
        self.change = lambda headers, content: (headers, content)
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def lose_next_answer(self, then=lambda: None):
        """Of a request that is no GET. The service has done it by then."""
        self.on_loss = then
