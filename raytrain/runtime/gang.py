"""Several workers, under Ray Train's TorchTrainer."""

import ipaddress
import os
import socket
import tempfile
from typing import Any

import psutil
import ray
import ray.train
from ray.train.backend import Backend
from ray.train.collective import broadcast_from_rank_zero
from ray.train.torch import TorchConfig, TorchTrainer
from ray.train.v2.api.config import ScalingConfig

from raytrain.runs import Outcome
from raytrain.runtime import actors
from raytrain.runtime.job import Ending, Job
from raytrain.runtime.worker import prepare_for_torch

_TRAIN_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


class _OwnRendezvous(TorchConfig):
    """Train's would listen on every interface, even when all ranks are on one machine."""

    @property
    def backend_cls(self) -> type[Backend]:
        return Backend


class _Trainer(TorchTrainer):
    def _create_default_callbacks(self) -> list[Any]:
        # Train's cleaner is a detached actor that needs Ray's dashboard. Without one it cleans
        # nothing and never ends. `leaks` does its job.
        callbacks = super()._create_default_callbacks()  # type: ignore[misc]
        return [each for each in callbacks if type(each).__name__ != "PlacementGroupCleanerCallback"]


def lead_gang(job: Job, rank_endings: list[Ending]) -> Ending:
    """The ranks add to `rank_endings` as they end, through this actor."""
    os.environ.update(_TRAIN_SETTINGS)
    scaling = ScalingConfig(
        num_workers=len(job.slots),
        resources_per_worker={"CPU": 0, "memory": job.group_mark},
        label_selector=[{"ray.io/node-id": slot.node} for slot in job.slots],
    )
    with tempfile.TemporaryDirectory(prefix="raytrain-gang-") as folder:
        trainer = _Trainer(
            _run_rank,
            train_loop_config={
                "job": job,
                "leader": ray.get_runtime_context().current_actor,
                "folder": folder,
            },
            torch_config=_OwnRendezvous(),
            scaling_config=scaling,
            run_config=ray.train.RunConfig(name=job.attempt.run, storage_path=folder),
        )
        cause = "a worker ended without a word"
        try:
            trainer.fit()
        except Exception as error:
            cause = f"a worker was lost: {' '.join(str(error).split())[:400]}"
    # One rank's fault breaks the others' connections, and those errors say nothing about the cause.
    return min(rank_endings, key=lambda e: e.outcome is Outcome.LOST, default=Ending(Outcome.LOST, cause))


def _run_rank(config: dict[str, Any]) -> None:
    prepare_for_torch()
    from raytrain.runtime.rank import run_rank

    job, context = config["job"], ray.train.get_context()
    # Train decides the ranks, so each takes one of its own node's slots.
    slot = [slot for slot in job.slots if slot.node == actors.this_node()][context.get_local_rank()]
    rank = context.get_world_rank()
    _meet(job, rank, config["folder"])
    ending = run_rank(job, slot, rank)
    is_clean = ending.outcome in (Outcome.FINISHED, Outcome.YIELDED)
    if rank == 0 or not is_clean:  # only the first rank knows that the checkpoint is written
        ray.get(config["leader"].note_rank_ending.remote(job.attempt, ending))
    if not is_clean:
        raise RuntimeError(ending.detail)  # so that Train ends the ranks that wait for this one


def _meet(job: Job, rank: int, folder: str) -> None:
    from raytrain.training.team import join_group

    own = ray.util.get_node_ip_address()
    if len({slot.node for slot in job.slots}) == 1 or ipaddress.ip_address(own).is_loopback:
        join_group(f"file://{folder}/rendezvous", rank, len(job.slots), _interface_of("127.0.0.1"))
        return
    with socket.socket(socket.AF_INET6 if ":" in own else socket.AF_INET) as probe:
        probe.bind((own, 0))
        url = f"tcp://{f'[{own}]' if ':' in own else own}:{probe.getsockname()[1]}"
    join_group(broadcast_from_rank_zero(url), rank, len(job.slots), _interface_of(own))


def _interface_of(address: str) -> str | None:
    """gloo would go by the host name, which many systems resolve to loopback."""
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, found in interfaces if any(each.address == address for each in found)), None)
