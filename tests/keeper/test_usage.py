"""A command's use of a GPU. What NVML would read is a stand-in."""

import os
import subprocess
from types import SimpleNamespace

import pytest

from raytrain.keeper.usage import UsageMeter
from raytrain.runtime.cluster import gpus
from raytrain.types.commands import Grant
from raytrain.types.status import GpuProcess

GIB = 2**30


@pytest.mark.parametrize(("held", "load"), [(3, 0.9), (5, 0.0)])
def test_only_its_own_memory_counts_against_its_grant(monkeypatch, held, load):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as command:
        card = gpus.GpuReading("A", 16 * GIB, 15 * GIB, {command.pid: held * GIB, 1: 9 * GIB})
        monkeypatch.setattr(gpus, "read_gpus", lambda _: [card])
        monkeypatch.setattr(gpus, "read_sensors", lambda _: {"gpu_load": load})
        shepherd = SimpleNamespace(pid=os.getpid(), command_pid=command.pid)
        usage = UsageMeter(Grant(1, ["2"], [4 * GIB], 0, 0, 60, 1, 60), shepherd)
        idle_since = usage.busy_at
        usage.read()
    assert usage.use.gpu_bytes == [held * GIB] and (usage.busy_at > idle_since) == bool(load)
    assert (usage.excess or "").startswith("it has held 5.0 GiB of GPU 2, past its 4.0 GiB") == (held == 5)


def test_a_process_from_no_queue_is_named_with_its_user():
    owners = {7: (1, "service", "python"), 8: (7, "service", "proof"), 9: (1, "carol", "python")}
    card = gpus.GpuReading("A", 16 * GIB, 3 * GIB, dict.fromkeys(owners, GIB), owners=owners)
    assert card.others({7}, GIB) == [GpuProcess(9, "carol", "python", GIB)]
