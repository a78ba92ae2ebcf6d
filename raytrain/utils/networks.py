"""Which addresses are open to strangers."""

import ipaddress
import socket
import ssl
from urllib.parse import urlsplit

from raytrain.utils.http import is_loopback


def is_plain_http(url: str) -> bool:
    """To another host, so that anybody on the network between can read it."""
    parts = urlsplit(url)
    return parts.scheme != "https" and not is_loopback(parts.hostname)


def addresses_of(host: str) -> list[ipaddress.IPv4Address | ipaddress.IPv6Address]:
    """Empty if the name does not resolve, which whoever uses it next reports."""
    try:
        found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return []
    return [ipaddress.ip_address(entry[4][0]) for entry in found]


def own_public_addresses() -> list[str]:
    import psutil

    entries = (entry for interface in psutil.net_if_addrs().values() for entry in interface)
    addresses = (entry.address for entry in entries if entry.family in (socket.AF_INET, socket.AF_INET6))
    return [address for address in addresses if ipaddress.ip_address(address).is_global]


def unanswered(error: BaseException | None) -> str | None:
    """Says why a server gave no answer, if that is what an HTTP library's error comes down to."""
    while error:
        if isinstance(error, TimeoutError):
            return "it does not answer in time"
        if isinstance(error, socket.gaierror):
            return "its host's name is not known here"
        if isinstance(error, ssl.SSLCertVerificationError):
            return f"its certificate is not trusted: {error.verify_message}"
        if isinstance(error, ConnectionError):
            return "it cannot be reached, or has closed the connection"
        error = error.__cause__ or error.__context__
    return None
