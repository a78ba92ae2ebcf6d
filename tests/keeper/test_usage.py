"""A command's use of a GPU. What NVML would read is a stand-in."""

import os
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest

from raytrain.keeper.usage import UsageMeter
from raytrain.runtime.cluster import gpus
from raytrain.types.commands import Grant
from raytrain.types.status import GpuProcess
from raytrain.utils.memory import private_bytes

GIB = 2**30
GRANT = Grant(
    attempt=1,
    devices=["2"],
    gpu_bytes=[4 * GIB],
    cpus=0,
    memory_bytes=0,
    seconds=60,
    grace_seconds=1,
    idle_seconds=60,
)


@pytest.mark.parametrize(("held", "load"), [(3, 0.9), (5, 0.0)])
def test_only_its_own_memory_counts_against_its_grant(monkeypatch, held, load):
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as command:
        used_by = {command.pid: held * GIB, 1: 9 * GIB}
        card = gpus.GpuReading("A", memory_bytes=16 * GIB, used_bytes=15 * GIB, used_by=used_by)
        monkeypatch.setattr(gpus, "read_gpus", lambda _: [card])
        monkeypatch.setattr(gpus, "read_sensors", lambda _: {"gpu_load": load})
        subreaper = SimpleNamespace(pid=os.getpid(), command_pid=command.pid)
        usage = UsageMeter(GRANT, subreaper)
        idle_since = usage.busy_at
        usage.read()
    assert usage.use.gpu_bytes == [held * GIB]
    assert (usage.busy_at > idle_since) == bool(load)
    if held == 5:
        assert usage.excess_warning.startswith("it has held 5.0 GiB of GPU 2, past its 4.0 GiB")
    else:
        assert usage.excess_warning is None


def test_a_process_from_no_queue_is_named_with_its_user():
    owners = {
        7: gpus.ProcessOwner(parent_pid=1, user="service", program="python"),
        8: gpus.ProcessOwner(parent_pid=7, user="service", program="proof"),
        9: gpus.ProcessOwner(parent_pid=1, user="carol", program="python"),
    }
    used_by = dict.fromkeys(owners, GIB)
    card = gpus.GpuReading("A", memory_bytes=16 * GIB, used_bytes=3 * GIB, used_by=used_by, owners=owners)
    assert card.foreign_processes(our_pids={7}, our_limit=GIB) == [GpuProcess(9, "carol", "python", GIB)]


def test_memory_that_forks_share_counts_once():
    script = """import os, sys
held = bytearray(b"x") * 2**26
if all(os.fork() for _ in range(4)):
    print(flush=True)
sys.stdin.read()"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-I", "-c", script], **pipes) as command:
        command.stdout.readline()
        parent = psutil.Process(command.pid)
        total = sum(map(private_bytes, [parent, *parent.children()]))
    assert 2**26 < total < 2**27
