"""Spares each process what raytrain never uses. The long tests start dozens of Ray nodes, and more workers.

`AS_INSTALLED` in tests/support/service.py turns this off, for the tests that must see all of Ray.
"""

import gc
import os
import sys

_LEFT_OUT = (
    # Only the dev environment has it, and requests imports it where it finds it.
    "chardet",
    # Without it, a node's agent is that of Ray's minimal install, which collects no statistics.
    "ray.dashboard.optional_deps",
)


def _start_no_helpers(node):
    """They serve the dashboard, a driver that prints its workers' output, and ray:// addresses."""
    for start in ("start_api_server", "start_log_monitor", "start_ray_client_server"):
        setattr(node.Node, start, lambda *_, **__: None)


def _hide_scipy(import_utils):
    """transformers imports its optimizers for the losses of object detection."""
    import_utils.is_scipy_available = lambda: False


def plants():
    if os.environ.get("PLANTED_LEAN_START") != "1":
        return {}
    gc.set_threshold(50_000)  # what imports make is there to stay
    sys.modules.update(dict.fromkeys(_LEFT_OUT))
    return {"ray._private.node": _start_no_helpers, "transformers.utils.import_utils": _hide_scipy}
