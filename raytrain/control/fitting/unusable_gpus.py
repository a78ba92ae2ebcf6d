"""GPUs that a worker found it cannot use. They count as drained until the next `up`, or `drain --undo`."""

from raytrain.control.assignments import Ending
from raytrain.scheduling.ledger import has_type
from raytrain.store import Store
from raytrain.types.runs import Outcome
from raytrain.types.status import ClusterView, WorkerStatus


def _gpus(store: Store) -> dict[str, WorkerStatus]:
    """By their places, as NODE:INDEX."""
    workers = (store.cluster.view() or ClusterView()).workers
    return {f"{each.node}:{_index(each)}": each for each in workers if each.device.startswith("gpu:")}


def _index(gpu: WorkerStatus) -> str:
    return gpu.device.removeprefix("gpu:")


def set_aside(store: Store, run_id: str, ending: Ending) -> Ending:
    """The run goes on elsewhere and spends no retry, or fails if no GPU is left for it."""
    assert ending.unusable_gpu and ending.detail
    node, index = ending.unusable_gpu
    place = f"{node}:{index}"
    causes = store.cluster.unusable_gpus() | {place: ending.detail}
    store.cluster.set_unusable_gpus(causes)
    gpus = _gpus(store)
    host = gpus[place].host if place in gpus else node[:8]
    detail = f"GPU {index} of {host} cannot be used: {ending.detail}"
    demand = store.runs.demand(run_id)
    left = [
        each for name, each in gpus.items() if name not in causes and has_type(each.kind, demand.gpu_type)
    ]
    if len(left) >= demand.workers:
        return Ending(Outcome.INTERRUPTED, detail)
    return Ending(Outcome.FAILED, f"{detail}. resources.gpu=0 trains on the CPU")


def try_again(store: Store, place: str) -> None:
    """`place` is as in the settings: a host or a node, with or without an index."""
    named = {
        name
        for name, each in _gpus(store).items()
        if place in (each.host, each.node, name, f"{each.host}:{_index(each)}")
    }
    for host in {each.host for name, each in _gpus(store).items() if name in named}:
        store.gangs.forget(host)
    causes = store.cluster.unusable_gpus()
    store.cluster.set_unusable_gpus({name: cause for name, cause in causes.items() if name not in named})


def warnings_of(view: ClusterView) -> list[str]:
    return [
        f"{each.device} of {each.host} is drained, because {each.fault}. "
        f"`raytrain drain {each.host} --undo` tries it again"
        for each in view.workers
        if each.fault
    ]
