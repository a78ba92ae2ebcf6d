"""What Ray Train runs in each rank. Its controller imports this too, so torch is imported late."""

import ipaddress
import socket
from dataclasses import dataclass
from typing import Any

import psutil
import ray
import ray.train
from ray.train.backend import BackendConfig
from ray.train.collective import broadcast_from_rank_zero

from raytrain.control.assignments import Assignment
from raytrain.runtime import actors
from raytrain.runtime.worker.process import load_torch, prepare_for_torch, run_part
from raytrain.types.runs import Outcome


@dataclass
class OwnRendezvous(BackendConfig):
    """Sets nothing up. Train's own would listen on every interface, even for ranks on one machine."""

    backend: str = "gloo"


def run_gang_rank(config: dict[str, Any]) -> None:
    prepare_for_torch()
    load_torch()
    from raytrain.training.process_group import join_group

    assignment = config["assignment"]
    rank = ray.train.get_context().get_world_rank()
    node = actors.this_node()
    rendezvous, address = _rendezvous(assignment, config["folder"])
    nodes = join_group(rendezvous, rank, len(assignment.slots), _interface_of(address), node)
    # Train decides the ranks, so each takes one of its own node's slots.
    local_slots = [slot for slot in assignment.slots if slot.node == node]
    local_rank = nodes[:rank].count(node)
    slot = local_slots[local_rank]
    ending = run_part(assignment, slot, rank)
    is_clean = ending.outcome in (Outcome.FINISHED, Outcome.STOPPED, Outcome.YIELDED)
    if rank == 0 or not is_clean:  # Only the first rank knows that the checkpoint is written.
        ray.get(config["leader"].note_rank_ending.remote(assignment.attempt, ending))
    if not is_clean:
        raise RuntimeError(ending.detail)  # Ray Train then ends the ranks that wait for this one.


def _rendezvous(assignment: Assignment, folder: str) -> tuple[str, str]:
    """Where the ranks meet, and the address at which this one listens."""
    own = ray.util.get_node_ip_address()
    if len({slot.node for slot in assignment.slots}) == 1 or ipaddress.ip_address(own).is_loopback:
        return f"file://{folder}/rendezvous", "127.0.0.1"
    is_ipv6 = ":" in own
    with socket.socket(socket.AF_INET6 if is_ipv6 else socket.AF_INET) as probe:
        probe.bind((own, 0))
        free_port = probe.getsockname()[1]
    url = f"tcp://[{own}]:{free_port}" if is_ipv6 else f"tcp://{own}:{free_port}"
    return broadcast_from_rank_zero(url), own


def _interface_of(address: str) -> str | None:
    """gloo would go by the host name, which many systems resolve to loopback."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(each.address == address for each in addresses):
            return name
    return None
