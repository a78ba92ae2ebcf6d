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


def node_versions() -> dict[str, str]:
    """Those that all machines of a cluster share. A build's suffix, as in torch's +cpu, may differ."""
    return {name: each.partition("+")[0] for name, each in library_versions().items()}
