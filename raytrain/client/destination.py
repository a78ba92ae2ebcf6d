"""Which service a command talks to, where it is not this home's own, and whether over plain HTTP."""

import json
import os
import tomllib
from pathlib import Path
from typing import Any, NamedTuple

from raytrain.errors import BadInput
from raytrain.home import Home

ALLOW_HTTP_VARIABLE = "RAYTRAIN_ALLOW_HTTP"


class Destination(NamedTuple):
    url: str
    origin: str  # what chose it


def machine_file() -> Path:
    import platformdirs

    return platformdirs.site_config_path("raytrain") / "service.toml"


def destination(home: Home) -> Destination | None:
    """The environment comes first, then a login, then the setting for the whole machine."""
    url = os.environ.get("RAYTRAIN_URL")
    if url:
        return Destination(url, "RAYTRAIN_URL")
    url = _login(home).get("url")
    if url:
        return Destination(url, "`raytrain login`, which `raytrain logout` undoes,")
    path = machine_file()
    try:
        machine = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return None
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None
    url = machine.get("url")
    if not isinstance(url, str):
        raise BadInput(f'{path} needs a line such as url = "http://127.0.0.1:8400"')
    return None if Path(str(machine.get("home", "/"))).resolve() == home.root else Destination(url, str(path))


def saved_token(home: Home, url: str) -> str | None:
    """A token goes only to the service that it was given for."""
    login = _login(home)
    return login.get("token") if login.get("url") == url else None


def login_allows_http(home: Home, url: str) -> bool:
    """The choice holds only for the service that it was made for."""
    login = _login(home)
    return login.get("url") == url and login.get("allow_http") is True


def save_login(home: Home, url: str, token: str, *, allow_http: bool = False) -> None:
    home.keep_secret(home.login_file, json.dumps({"url": url, "token": token, "allow_http": allow_http}))


def _login(home: Home) -> dict[str, Any]:
    try:
        return dict(json.loads(home.login_file.read_bytes()))
    except FileNotFoundError:
        return {}
    except (ValueError, TypeError):
        raise BadInput(f"{home.login_file} is damaged: `raytrain logout` removes it") from None


def environment_allows_http() -> bool:
    value = os.environ.get(ALLOW_HTTP_VARIABLE, "")
    if value not in ("", "0", "1"):
        raise BadInput(f'{ALLOW_HTTP_VARIABLE} is 1 or 0, not "{value}"')
    return value == "1"


def plain_http_refusal(url: str) -> BadInput:
    return BadInput(
        f"{url} is plain HTTP to another host, where anybody on the network could read your token, "
        "so nothing was sent. Use the service's https:// address, or an SSH tunnel to 127.0.0.1. "
        f"On a network that you trust, allow it with `raytrain login --allow-http {url}`, "
        f"{ALLOW_HTTP_VARIABLE}=1 or Client(allow_http=True)"
    )
