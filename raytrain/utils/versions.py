"""The versions of what decides a run's numbers."""

import platform
from functools import cache
from importlib.metadata import version

from raytrain.version import __version__

_LIBRARIES = ("torch", "transformers", "tokenizers", "numpy", "ray")


@cache
def library_versions() -> dict[str, str]:
    return {"raytrain": __version__, "python": platform.python_version()} | {
        n: version(n) for n in _LIBRARIES
    }
