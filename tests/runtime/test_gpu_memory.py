"""The GPU paths that need no GPU. NVML is a stand-in here."""

from collections import Counter
from types import SimpleNamespace

import psutil
import pynvml
import pytest

from raytrain.control.assignments import Ending
from raytrain.control.fitting.resources import job_size
from raytrain.control.runs.endings import end_attempt
from raytrain.home import Home
from raytrain.runtime.cluster import node_gpus
from raytrain.runtime.cluster.gpus import GpuReading, ProcessOwner, read_gpus
from raytrain.store import Store
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome, Slot
from raytrain.types.status import ClusterView, MachineType
from tests.support.samples import tiny_spec


@pytest.mark.parametrize(
    ("used_by", "our_limit", "previous", "foreign"),
    [
        pytest.param({7: 4, 8: 6}, 20, 0, 6, id="ours are told apart by pid"),
        pytest.param({8: 10}, 0, 3, 10, id="we have nothing there"),
        pytest.param({901: 4, 902: 6}, 20, 6, 6, id="in a container the last answer stands"),
        pytest.param({901: 2, 902: 8}, 3, 0, 7, id="in a container more than ours may hold is foreign"),
    ],
)
def test_what_other_programs_hold(used_by, our_limit, previous, foreign):
    reading = GpuReading("A", memory_bytes=100, used_bytes=10, used_by=used_by)
    assert reading.foreign_bytes([7], our_limit, previous) == foreign


def test_a_workers_proof_is_not_another_program():
    owners = {8: ProcessOwner(parent_pid=7, user="lab", program="python")}
    reading = GpuReading("A", memory_bytes=100, used_bytes=10, used_by={7: 1, 8: 6, 9: 3}, owners=owners)
    assert reading.foreign_bytes([7], 20, 0) == 3


@pytest.fixture
def nvml(monkeypatch):
    """Fakes three cards, and returns a function that makes an NVML call fail for one card or for all."""
    answers = {
        "Init": lambda: None,
        "DeviceGetCount": lambda: 3,
        "DeviceGetHandleByIndex": int,
        "DeviceGetHandleByUUID": str,
        "DeviceGetUUID": "GPU-{}abc".format,
        "DeviceGetName": "card {}".format,
        "DeviceGetMemoryInfo": lambda _, version: SimpleNamespace(total=100, reserved=5, used=10),
        "DeviceGetComputeRunningProcesses": lambda _: [SimpleNamespace(pid=1, usedGpuMemory=None)],
    }
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvml{name}", answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(node_gpus, "READING_SECONDS", 0)

    def fail(name, error, card=None):
        def answer(*arguments, **options):
            if error and card in (None, *arguments):
                raise pynvml.NVMLError(getattr(pynvml, f"NVML_ERROR_{error}"))
            return answers[name](*arguments, **options)

        monkeypatch.setattr(pynvml, f"nvml{name}", answer)

    return fail


@pytest.mark.parametrize(
    ("visible", "cards"), [("2,0", [2, 0]), ("GPU-1", [1]), ("0,9,1", [0]), ("", []), ("MIG-a", ["MIG-a"])]
)
def test_gpus_are_numbered_as_cuda_numbers_them(nvml, monkeypatch, visible, cards):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    labelled = zip(cards, visible.split(","), strict=False)
    assert read_gpus(len(cards)) == [GpuReading(f"card {n}", 95, 10, {}, label=name) for n, name in labelled]


def test_an_index_stands_for_the_mig_slice_that_a_container_was_given(nvml, monkeypatch):
    def slice_of(card, index):
        if index != 2:
            raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_FOUND)
        return f"{card}, slice {index}"

    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigMode", lambda card: [int(card == 0)] * 2)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMaxMigDeviceCount", lambda _: 7)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetMigDeviceHandleByIndex", slice_of)
    nvml("DeviceGetMemoryInfo", "NO_PERMISSION", 0)
    assert read_gpus(3)[:2] == [
        GpuReading("card 0, slice 2", 95, 10, {}, label="0"),
        GpuReading("card 1", 95, 10, {}, label="1"),
    ]


@pytest.mark.parametrize(
    ("call", "error", "card", "drained"),
    [
        ("DeviceGetHandleByIndex", "GPU_IS_LOST", 1, [False, True, False]),
        ("DeviceGetMemoryInfo", "NO_PERMISSION", 0, [True, False, False]),
        ("DeviceGetComputeRunningProcesses", "NOT_SUPPORTED", None, [False] * 3),
        ("Init", "LIB_RM_VERSION_MISMATCH", None, [True] * 3),
        ("Init", "DRIVER_NOT_LOADED", None, [True] * 3),
    ],
)
def test_a_gpu_that_cannot_be_read_is_drained_until_it_can_and_never_logical(
    nvml, call, error, card, drained
):
    gpus = node_gpus.NodeGpus("node", 3, is_local=True)
    seen = []
    for fault in (None, error, None):
        nvml(call, fault, card)
        gpus.update([], Counter(), is_wanted=True)
        seen.append(gpus.devices)
    before, during, after = seen
    assert [device.drained for device in during] == drained
    assert ["unreadable" in device.kind for device in during] == drained
    assert {device.memory_bytes for device in during} == {95}
    assert after == before


def test_a_gpu_without_memory_of_its_own_has_the_machines(nvml):
    nvml("DeviceGetMemoryInfo", "NOT_SUPPORTED")
    assert read_gpus(3)[0].memory_bytes == psutil.virtual_memory().total


def test_memory_that_an_ended_run_has_not_freed_yet_is_not_taken_for_another_programs(monkeypatch):
    monkeypatch.setattr(node_gpus, "READING_SECONDS", 0)
    gpus = node_gpus.NodeGpus("node", 1, is_local=True)
    foreign = []
    # The pids are the host's, as in a container. Another program holds 10 throughout.
    # Two runs start, and one ends.
    for used, our_limit in ((10, 0), (70, 80), (70, 40), (40, 40), (95, 40)):
        reading = GpuReading("A", memory_bytes=100, used_bytes=used, used_by={900: used})
        monkeypatch.setattr(node_gpus, "read_gpus", lambda _, reading=reading: [reading])
        gpus.update([7], Counter({0: our_limit}), is_wanted=True)
        foreign.append(gpus.devices[0].foreign_bytes)
    assert foreign == [10, 10, 10, 10, 55]


def test_out_of_memory_widens_the_share_then_cuts_the_micro_batch_then_recomputes_then_fails(tmp_path):
    home = Home(tmp_path)
    store = Store(home.store_file)
    machines = [MachineType(cpus=8, gpus=1, gpu_type="A", gpu_bytes=80 * 2**30, count=1)]
    spec = tiny_spec("x", overrides=["resources={}"])
    store.cluster.set_view(ClusterView(machine_types=machines))
    run = store.runs.create(spec.to_json(), job_size(spec, machines), "alice", None)
    store.runs.transition(run, Trigger.READY, None)
    tried = []
    while attempt := store.attempts.start(run, "worker", [Slot("node", device=0, share=1)], "here"):
        train = store.runs.spec(run)["train"]
        tried.append((store.runs.demand(run).gpu, train["micro_batch_size"], train["batch_size"]))
        end_attempt(home, store, attempt, Ending(Outcome.OUT_OF_MEMORY, "no room for caf\udce9"), 0)
    assert tried == [
        (1 / 16, 4, 4),
        (1 / 8, 4, 4),
        (1 / 4, 4, 4),
        (1 / 2, 4, 4),
        (1, 4, 4),
        (1, 2, 4),
        (1, 1, 4),
        (1, 1, 4),
    ]
    assert store.runs.spec(run)["train"]["activation_checkpointing"]
    assert "even with one sequence" in store.views.get(run).reason
    # Text that is not valid Unicode must not stop the scheduler.
    assert store.views.get(run).reason.endswith("caf?")
