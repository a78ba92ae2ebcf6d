"""urllib, held to the one address that it was given."""

import ipaddress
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


def is_loopback(host: str | None) -> bool:
    """No name is looked up, because a name may resolve to another address when the request is sent."""
    try:
        address = ipaddress.ip_address(host or "")
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified


def opener_for(url: str, *, is_local: bool = False) -> OpenerDirector:
    """It follows no redirect and keeps this machine away from proxies, so a request reaches only `url`."""
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_valid = False
    if not is_valid:
        raise BadInput(f'"{url}" is not the URL of a service, such as http://127.0.0.1:8000')
    opener = OpenerDirector()
    for handler in (
        ProxyHandler({} if is_local or is_loopback(parts.hostname) else None),
        HTTPSHandler() if parts.scheme == "https" else HTTPHandler(),
        HTTPErrorProcessor(),
        HTTPDefaultErrorHandler(),
    ):
        opener.add_handler(handler)
    return opener
