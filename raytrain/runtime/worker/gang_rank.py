"""What Ray Train runs in each rank. Its controller imports this too, so torch is imported late."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray
import ray.train
from ray.train.backend import BackendConfig

from raytrain.control.assignments import CLEAN_OUTCOMES, Ending, Part
from raytrain.runtime import actors
from raytrain.runtime.train_compat import ScalingConfig, torch_trainer
from raytrain.runtime.worker.process import load_torch, prepare_for_torch, run_part
from raytrain.types.runs import Slot

_TRAIN_SETTINGS = {
    "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5",
    "RAY_TRAIN_METRICS_ENABLED": "0",
    "RAY_TRAIN_ENABLE_PREEMPTION_WATCHER": "0",  # The scheduler watches for nodes that leave.
    "RAY_CHDIR_TO_TRIAL_DIR": "0",
}


@dataclass
class OwnRendezvous(BackendConfig):
    """Sets nothing up. Train's own would listen on every interface, even for ranks on one machine."""

    backend: str = "gloo"


def run_ranks(gang_id: str, slots: Sequence[Slot], group_tag: int, leader: Any, folder: Path) -> None:
    """In the leader. It returns once all ranks are dismissed, and raises as soon as one of them fails."""
    os.environ.update(_TRAIN_SETTINGS)
    scaling = ScalingConfig(
        num_workers=len(slots),
        resources_per_worker={"CPU": 0, "memory": group_tag},
        label_selector=[{"ray.io/node-id": slot.node} for slot in slots],
    )
    trainer = torch_trainer()(
        run_gang_rank,
        train_loop_config={"gang": gang_id, "leader": leader},
        torch_config=OwnRendezvous(),
        scaling_config=scaling,
        run_config=ray.train.RunConfig(name=gang_id, storage_path=str(folder)),
    )
    trainer.fit()


def run_gang_rank(config: dict[str, Any]) -> None:
    gang_id = config["gang"]
    leader = config["leader"]
    own_actor = ray.get_runtime_context().current_actor
    index = ray.get(leader.join_gang.remote(gang_id, own_actor, actors.this_node(), os.getpid()))
    prepare_for_torch()
    load_torch()
    while part := ray.get(leader.next_part.remote(gang_id, index)):
        if isinstance(part, Part):
            ending = _perform(part)
            ray.get(leader.note_rank_ending.remote(gang_id, index, ending))
            if ending.outcome not in CLEAN_OUTCOMES:
                raise RuntimeError(ending.detail)  # Ray Train then ends the ranks that wait for this one.


def _perform(part: Part) -> Ending:
    """Its GPU's memory is free again when this returns, since another run may be about to get it."""
    from raytrain.runtime.worker.rank import rehearse
    from raytrain.training.devices import release_memory
    from raytrain.training.process_group import join_group, leave_group

    slots = part.assignment.slots
    if part.rendezvous is None:
        ending = rehearse(part)
    else:
        is_local = part.rendezvous.startswith("file:")
        address = "127.0.0.1" if is_local else ray.util.get_node_ip_address()
        join_group(part.rendezvous, part.rank, len(slots), _interface_of(address))
        ending = run_part(part.assignment, slots[part.rank], part.rank)
    if ending.outcome in CLEAN_OUTCOMES:
        release_memory()
        if part.rendezvous:
            leave_group()
    return ending


def _interface_of(address: str) -> str | None:
    """gloo would go by the host name, which many systems resolve to loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return name
    return None
