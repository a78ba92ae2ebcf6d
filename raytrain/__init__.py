"""A Ray-based cluster scheduler for small language-model runs."""

from typing import TYPE_CHECKING, Any

from raytrain.custom_metrics import log_metric
from raytrain.errors import (
    BadInput,
    Forbidden,
    NotFound,
    NotSignedIn,
    RaytrainError,
    ServiceUnreachable,
    SpecError,
)
from raytrain.version import __version__ as __version__

if TYPE_CHECKING:
    from raytrain.client import Client

__all__ = [
    "BadInput",
    "Client",
    "Forbidden",
    "NotFound",
    "NotSignedIn",
    "RaytrainError",
    "ServiceUnreachable",
    "SpecError",
    "log_metric",
]


def __getattr__(name: str) -> Any:
    # Lazy, so that a worker which imports one subpackage does not load the client.
    if name == "Client":
        from raytrain.client import Client

        return Client
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
