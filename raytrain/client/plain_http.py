"""Keeps tokens off plain HTTP to other hosts, where anybody on the network between can read them."""

import os

from raytrain.errors import BadInput

VARIABLE = "RAYTRAIN_ALLOW_HTTP"


def is_allowed_by_environment() -> bool:
    value = os.environ.get(VARIABLE, "")
    if value not in ("", "0", "1"):
        raise BadInput(f'{VARIABLE} is 1 or 0, not "{value}"')
    return value == "1"


def refusal(url: str) -> BadInput:
    return BadInput(
        f"{url} is plain HTTP to another host, where anybody on the network could read your token, "
        "so nothing was sent. Use the service's https:// address, or an SSH tunnel to 127.0.0.1. "
        f"On a network that you trust, allow it with `raytrain login --allow-http {url}`, "
        f"{VARIABLE}=1 or Client(allow_http=True)"
    )
