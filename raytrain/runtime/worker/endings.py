"""What an error on a worker means for its attempt."""

import socket
from pathlib import Path

from ray.exceptions import RayError

from raytrain.control.assignments import Assignment, Ending
from raytrain.data.cache.shards import DamagedShard
from raytrain.errors import Damage, Outage, RaytrainError
from raytrain.runtime import actors
from raytrain.runtime.service.environment import node_folder
from raytrain.runtime.worker.reporting import NeedsOwnProcess
from raytrain.store.attempts import StaleAttempt
from raytrain.training import cuda_errors
from raytrain.training.cuda_errors import UnusableGpu
from raytrain.training.preparing import CaptureFailed
from raytrain.types.runs import Outcome, Slot
from raytrain.utils.files import is_disk_full
from raytrain.utils.formatting import first_words
from raytrain.utils.tracebacks import place_under

_MACHINE_SIGNS = ("nccl", "gloo", "connection", "busy or unavailable", "database is locked", "disk i/o")


def ending_after(assignment: Assignment, slot: Slot, error: Exception) -> Ending:
    if is_disk_full(error):
        return _full_disk(assignment, slot, error)
    if slot.device is not None and (isinstance(error, UnusableGpu) or cuda_errors.is_broken_card(error)):
        cause = str(error).strip().partition("\n")[0]
        return Ending(Outcome.LOST, cause, unusable_gpu=(slot.node, slot.device))
    ending = ending_of(error)
    if assignment.launch.code and ending.outcome in (Outcome.FAILED, Outcome.LOST):
        place = place_under(Path.cwd(), error)  # In its worker, the working folder is the code's.
        if place:  # An error in the spec's own code would come again on any machine.
            return Ending(Outcome.FAILED, f"{place}: {ending.detail}")
    return ending


def _full_disk(assignment: Assignment, slot: Slot, error: Exception) -> Ending:
    if slot.node == assignment.home_node or isinstance(error, actors.ServiceDiskFull):
        return Ending(Outcome.DISK_FULL, "the disk is full on the service's machine")
    detail = f"the disk is full on {socket.gethostname()}, under {node_folder()}"
    return Ending(Outcome.DISK_FULL, detail, full_node=slot.node)


def ending_of(error: Exception) -> Ending:
    """Only a fault of the machine is worth another try."""
    cause = f"{type(error).__name__}: {first_words(error, 600)}"
    if isinstance(error, StaleAttempt):
        return Ending(Outcome.CANCELLED)
    if isinstance(error, NeedsOwnProcess):
        return Ending(Outcome.YIELDED, "it goes on in a process of its own, because it has no CUDA graph")
    if isinstance(error, Damage | Outage):  # A copy went wrong on its way, or the archive is away.
        return Ending(Outcome.LOST, str(error))
    if isinstance(error, RaytrainError):
        return Ending(Outcome.FAILED, str(error), is_step_fault=isinstance(error, CaptureFailed))
    if cuda_errors.is_out_of_memory(error):
        return Ending(Outcome.OUT_OF_MEMORY, cause)
    is_machine = isinstance(error, OSError | RayError | DamagedShard)
    if is_machine or any(sign in cause.lower() for sign in _MACHINE_SIGNS):
        return Ending(Outcome.LOST, cause)
    outcome = Outcome.LOST if cuda_errors.is_of_the_machine(error) else Outcome.FAILED
    return Ending(outcome, cause, is_step_fault=True)
