"""A real service in a home that is thrown away."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from raytrain import Client
from raytrain.home import Home
from raytrain.runtime.service import launcher


@contextmanager
def temporary_service() -> Iterator[tuple[Client, Path]]:
    """Gives its client, and a folder for the benchmark's own files."""
    with tempfile.TemporaryDirectory(prefix="raytrain-benchmark-") as folder:
        home = Home(Path(folder, "home"))
        try:
            yield Client(launcher.start(home, launcher.Options())[0].url, home.token), Path(folder)
        finally:
            launcher.stop(home)
