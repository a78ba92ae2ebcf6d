"""Starting actors, and calling those of the service, any of which may be restarting."""

import errno
import os
import time
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import ray
from ray.exceptions import OutOfMemoryError, RayActorError, RayTaskError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from raytrain.runtime.service.environment import restore_user_home
from raytrain.utils.files import is_disk_full

PATIENCE_SECONDS = 120
THREADS = 64
LOW_ON_MEMORY = "Ray killed its worker, because its node ran low on memory"
_CAUSES = {
    "low on memory": LOW_ON_MEMORY,
    "node has died": "its node was lost",
    "node was terminated": "its node was taken away",
    "not schedulable": "its node was lost",
    "connection error code": "its worker's process died: it was killed, or it crashed",
    "temporarily unavailable": "its worker stopped answering",
    "health check failed": "one of its workers stopped answering",
}


def this_node() -> str:
    return str(ray.get_runtime_context().get_node_id())


def _on(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


@cache
def _remote(target: Any, **options: Any) -> Any:
    return ray.remote(num_cpus=0, **options)(target)


def start(kind: type, name: str, node: str, *arguments: Any, detached: bool = False, **more: Any) -> Any:
    """It reserves nothing in Ray: cores and GPUs are counted in the scheduler's own ledger."""
    lifetime = "detached" if detached else None
    options = {
        "name": name,
        "lifetime": lifetime,
        "max_concurrency": THREADS,
        "scheduling_strategy": _on(node),
    }
    return _remote(kind).options(**options, **more).remote(*arguments)


def _raytrain_task(function: Callable[..., Any], *arguments: Any) -> Any:
    restore_user_home()
    return function(*arguments)


def _one_off_task(function: Callable[..., Any], *arguments: Any) -> Any:
    """It is a function of its own, because Ray limits a process's calls by function."""
    return _raytrain_task(function, *arguments)


def start_task(node: str | None, function: Callable[..., Any], *arguments: Any, alone: bool = False) -> Any:
    """On that node, or spread over all of them. With `alone`, its process ends with it."""
    options = {"name": function.__name__, "scheduling_strategy": _on(node) if node else "SPREAD"}
    task = _remote(_one_off_task, max_calls=1) if alone else _remote(_raytrain_task)
    return task.options(**options).remote(function, *arguments)


def own_error(error: BaseException) -> BaseException:
    """What the remote code raised, without Ray's traceback in its message."""
    return error.cause if isinstance(error, RayTaskError) else error


def cause_of_death(error: BaseException) -> str:
    """Ray's account of a lost worker, in a few words."""
    text = " ".join(str(own_error(error)).split())
    for sign, cause in _CAUSES.items():
        if sign in text:
            return cause
    return f"its worker was lost: {type(own_error(error)).__name__}: {text[-400:]}"


class ServiceDiskFull(OSError):
    """It is the service's disk that is full, and not the caller's."""


class ServiceActor:
    """A call waits out a restart and is then made again, so every method must be safe to repeat."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._handle: Any = None

    def call(self, method: str, *arguments: Any) -> Any:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while True:
            try:
                handle = self._handle or ray.get_actor(self._name)
                self._handle = handle
                return ray.get(getattr(handle, method).remote(*arguments))
            except RayTaskError as error:
                if is_disk_full(error.cause):
                    raise ServiceDiskFull(errno.ENOSPC, os.strerror(errno.ENOSPC)) from None
                raise error.cause from None
            except (RayActorError, OutOfMemoryError, ValueError):
                # The actor died, or its successor has no name yet.
                self._handle = None
                if time.monotonic() > deadline:
                    raise ConnectionError(
                        f"the {self._name} has been gone for {PATIENCE_SECONDS} s"
                    ) from None
                time.sleep(0.2)


class _Proxy:
    def __init__(self, name: str) -> None:
        self._actor = ServiceActor(name)

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._actor.call, method)


def proxy(name: str) -> Any:
    """It has the actor's methods, with positional arguments. Annotate it, so that mypy checks the calls."""
    return _Proxy(name)
