"""urllib, held to the one address that it was given."""

from urllib.parse import urlsplit
from urllib.request import (
    HTTPDefaultErrorHandler,
    HTTPErrorProcessor,
    HTTPHandler,
    HTTPSHandler,
    OpenerDirector,
    ProxyHandler,
)

from raytrain.errors import BadInput


def opener_for(url: str) -> OpenerDirector:
    """It follows no redirect and keeps loopback away from proxies, so a request reaches only `url`."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise BadInput(f'"{url}" is not the URL of a service, such as http://127.0.0.1:8000')
    opener = OpenerDirector()
    for handler in (
        ProxyHandler({} if parts.hostname in ("127.0.0.1", "localhost", "::1") else None),
        HTTPSHandler() if parts.scheme == "https" else HTTPHandler(),
        HTTPErrorProcessor(),
        HTTPDefaultErrorHandler(),
    ):
        opener.add_handler(handler)
    return opener
