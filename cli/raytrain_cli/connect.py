"""The client that a command talks through."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache

from raytrain.client import Client
from raytrain.client.destination import destination
from raytrain.errors import ServiceUnreachable
from raytrain.home import Home
from raytrain.runtime.service.readiness import is_ready
from raytrain_cli.output import tell

SERVICE_IS_DOWN = "The service is not running; runs go on after `raytrain up`."


def is_remote() -> bool:
    return destination(Home.default()) is not None


def is_service_down() -> bool:
    return not is_remote() and not Home.default().running_service()


def started_client() -> Client:
    """Starts the embedded service if none runs."""
    if not is_remote() and not ((service := Home.default().running_service()) and is_ready(service)):
        from raytrain.runtime.service import launcher

        if is_service_down():
            tell("Starting the service; `raytrain down` stops it.")
        launcher.start(Home.default(), tell=tell)
    return Client()


def client(*, create: bool = False) -> Client:
    """With the service down, this process serves the home's store to itself: runs outlive the cluster."""
    if not is_service_down():
        return Client()
    return _offline_client(Home.default(), create)


@cache
def _offline_client(home: Home, create: bool) -> Client:
    if not (create or home.store_file.exists()):
        raise ServiceUnreachable("the service is not running; `raytrain up` or `raytrain submit` starts it")
    home.create()  # a backup may lack the secrets
    import socket

    from raytrain.server.serving import serve_in_background

    listener = socket.create_server(("127.0.0.1", 0))
    serve_in_background(home, listener)
    return Client(f"http://127.0.0.1:{listener.getsockname()[1]}", home.token)


@contextmanager
def upload_progress() -> Iterator[Callable[[str, int, int], None]]:
    if not is_remote():  # nothing is uploaded, and the bar is slow to import
        yield lambda *_: None
        return
    from raytrain_cli.views.progress import showing_uploads

    with showing_uploads() as progress:
        yield progress
