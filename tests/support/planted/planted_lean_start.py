"""Spares each process what raytrain never uses. The long tests start dozens of Ray nodes, and more workers.

`AS_INSTALLED` in tests/support/service.py turns this off, for the tests that must see all of Ray.
"""

import gc
import importlib
import os
import pickle
import sys
from importlib.machinery import PathFinder
from pathlib import Path
from types import ModuleType

_LEFT_OUT = (
    # Only the dev environment has it, and requests imports it where it finds it.
    "chardet",
    # Without it, a node's agent is that of Ray's minimal install, which collects no statistics.
    "ray.dashboard.optional_deps",
    # It sends Ray's events to the dashboard.
    "ray.dashboard.modules.aggregator.aggregator_agent",
)
# transformers imports these where it finds them, and the tests' runs use none.
_LEFT_OUT_OF_WORKERS = ("kernels", "PIL")


class _ImportedOnUse(ModuleType):
    def __getattr__(self, name):
        if sys.modules.get(self.__name__) is self:
            del sys.modules[self.__name__]
        return getattr(importlib.import_module(self.__name__), name)


def _start_no_helpers(node):
    """They serve the dashboard, a driver that prints its workers' output, ray:// and the autoscaler."""
    for start in ("start_api_server", "start_log_monitor", "start_ray_client_server"):
        setattr(node.Node, start, lambda *_, **__: None)
    start_monitor = node.Node.start_monitor
    node.Node.start_monitor = lambda self: self._ray_params.autoscaling_config and start_monitor(self)


def _put_off_the_import_of_requests(_):
    """It is a quarter of Ray's own import, and hardly any of Ray's processes uses it."""
    if "requests" not in sys.modules:
        stand_in = _ImportedOnUse("requests")
        stand_in.__spec__ = PathFinder.find_spec("requests")
        sys.modules["requests"] = stand_in


def _shorten_the_import_of_transformers(import_utils):
    """It imports scipy for object detection, and reads the source of every model to list their names."""
    import_utils.is_scipy_available = lambda: False
    scan = import_utils.define_import_structure
    kept = Path(os.environ["PLANTED_HOLD"]).with_name("models.pickle")

    def scan_once_for_all_processes(path, prefix=None):
        is_all_models = Path(path).name == "models" or Path(path).parts[-2:] == ("models", "__init__.py")
        if not is_all_models:
            return scan(path, prefix)
        own = kept.with_suffix(f".{prefix}")
        if not own.exists():
            draft = own.with_suffix(f".{os.getpid()}")
            draft.write_bytes(pickle.dumps(scan(path, prefix)))
            draft.replace(own)
        return pickle.loads(own.read_bytes())

    import_utils.define_import_structure = scan_once_for_all_processes


def _read_no_docstrings(fields):
    """pydantic parses the source of each section of the spec, for words that only an editor shows."""
    fields.extract_docstrings_from_cls = lambda *_, **__: {}


def _warm_no_worker_before_a_run(actor):
    """Many of the tests' services only run commands, or are stopped at once."""
    should_prewarm = actor.Scheduler._should_prewarm

    def only_for_a_run(scheduler, *arguments):
        scheduler._is_first_cycle = False
        return should_prewarm(scheduler, *arguments)

    actor.Scheduler._should_prewarm = only_for_a_run


def plants():
    if os.environ.get("PLANTED_LEAN_START") != "1":
        return {}
    gc.set_threshold(50_000)  # what imports make is there to stay
    sys.modules.update(dict.fromkeys(_LEFT_OUT))
    if any(word.endswith("default_worker.py") for word in sys.orig_argv):
        sys.modules.update(dict.fromkeys(_LEFT_OUT_OF_WORKERS))
    return {
        "ray._private.log": _put_off_the_import_of_requests,
        "ray._private.node": _start_no_helpers,
        "transformers.utils.import_utils": _shorten_the_import_of_transformers,
        "pydantic._internal._fields": _read_no_docstrings,
        "raytrain.runtime.scheduler.actor": _warm_no_worker_before_a_run,
    }
