"""The commands and the Prometheus families, read from the code."""

import tempfile
from pathlib import Path

import typer

from raytrain.control.accounts.privacy import Viewer
from raytrain.data.cache.index import CacheIndex
from raytrain.home import Home
from raytrain.server.prometheus import StoreCollector
from raytrain.store import Store
from raytrain.types.users import NOBODY
from raytrain_cli.main import app_for


def commands():
    """By their names, such as `cache ls`."""
    found = {}
    for name, command in typer.main.get_command(app_for()).commands.items():
        inner = getattr(command, "commands", {"": command})
        found |= {f"{name} {word}".strip(): each for word, each in inner.items()}
    return found


def arguments_of(command):
    return [each for each in command.params if each.param_type_name == "argument"]


def options_of(command):
    return [each for each in command.params if each.param_type_name == "option"]


def families():
    """Each one's name, type, labels and help."""
    with tempfile.TemporaryDirectory() as folder:
        home = Home(Path(folder))
        store = Store(home.store_file)
        collected = StoreCollector(home, store, CacheIndex(home.cache), Viewer(home, store, NOBODY)).collect()
        return [
            (each.name + "_total" * (each.type == "counter"), each.type, each._labelnames, each.documentation)
            for each in collected
        ]
