"""Which addresses are open to strangers."""

import ipaddress
import socket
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
