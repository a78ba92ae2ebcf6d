"""Finds a home that has moved, by the service that runs in it."""

from contextlib import suppress
from pathlib import Path

import psutil

from raytrain.home import Home

_API = ["-P", "-m", "raytrain.server.serving"]


def has_id(home: Home, home_id: str | None) -> bool:
    try:
        return home.id == home_id
    except OSError:
        return False


def running_home(home_id: str | None) -> Home | None:
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            arguments = process.cmdline()
            if arguments[1:4] != _API or len(arguments) < 5:
                continue
            home = Home(Path(arguments[4]))
            # Another account could pose as the home, with links to its secrets.
            if process.uids().real == home.ray_token_file.stat().st_uid and has_id(home, home_id):
                return home
    return None
