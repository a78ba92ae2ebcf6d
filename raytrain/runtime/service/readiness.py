"""Asks whether a service accepts runs. The CLI imports this apart from the launcher, which loads slowly."""

import json
from http.client import HTTPConnection, HTTPException
from urllib.parse import urlsplit

from raytrain.home import Service


def is_ready(service: Service) -> bool:
    connection = HTTPConnection(urlsplit(service.url).netloc, timeout=2)
    try:
        connection.request("GET", "/api/v1/health")
        return bool(json.load(connection.getresponse())["ready"])
    except (OSError, HTTPException, ValueError, KeyError):
        return False
    finally:
        connection.close()
