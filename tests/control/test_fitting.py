import pytest

from raytrain.control.fitting.estimates import outlook_without_a_cluster
from raytrain.control.fitting.resources import job_size
from raytrain.errors import SpecError
from raytrain.spec import load_spec, parse_spec
from raytrain.spec.cost import GIB
from raytrain.types.status import MachineType

CORES = MachineType(12, 0, None, None, 1)
SMALL, LARGE = MachineType(8, 2, "Tesla T4", 15 * GIB, 1), MachineType(32, 4, "NVIDIA A100", 80 * GIB, 1)


def spec(*overrides):
    return load_spec({"data": {"sources": ["x"]}, "train": {"steps": 10}}, overrides).spec


def fitted(spec, machines, **more):
    return parse_spec(job_size(spec, machines, **more).spec)


@pytest.mark.parametrize(("workers", "cores"), [(1, 8), (2, 6), (5, 2)])
def test_without_gpus_auto_means_cores(workers, cores):
    resources = fitted(spec(f"resources.workers={workers}"), [CORES]).resources
    assert (resources.gpu, resources.cpus) == (0, cores)


def test_auto_gives_a_small_run_a_part_of_a_gpu_and_a_large_one_all_of_it():
    assert fitted(spec("model.preset=nano"), [LARGE]).resources.gpu <= 1 / 8
    large = job_size(spec("model.preset=large"), [SMALL, LARGE])
    assert large.demand.gpu == 1 and 15 * GIB < large.demand.gpu_bytes < 80 * GIB
    assert 1 <= large.spec["train"]["micro_batch_size"] < 256


def test_what_is_settled_stays_so_on_other_machines():
    resolved = fitted(spec("model.preset=small"), [SMALL])
    assert fitted(resolved, [LARGE]) == resolved != fitted(spec("model.preset=small"), [LARGE])


@pytest.mark.parametrize(
    ("change", "machines", "message"),
    [
        ("resources.gpu=0.5", [CORES], "the cluster has none"),
        ("resources.workers=7", [SMALL, LARGE], "can have 6 at most"),
        ("resources.gpu_type=H100", [SMALL, LARGE], "it has: NVIDIA A100, Tesla T4"),
        ("resources={gpu_type: t4, workers: 3}", [SMALL, LARGE], "can have 2 at most"),
        ("model.preset=large", [SMALL], "the largest GPU has 15.0 GiB"),
        ("resources.cpus=9", [SMALL], "9 cores"),
        ("resources.cpus=13", [CORES], "the largest node has 12"),
        ("resources.cpus=0", [CORES], "at least 1 core"),
        ("resources.workers=13", [CORES], "12 at most"),
    ],
)
def test_what_can_never_be_granted_is_refused(change, machines, message):
    with pytest.raises(SpecError, match=message):
        fitted(spec(change), machines)


def with_memory(gibibytes, count=1):
    return [MachineType(4, 0, None, None, count, int(gibibytes * GIB))]


def test_a_micro_batch_of_auto_shrinks_only_where_the_host_is_too_small():
    micro = spec("model.preset=micro")
    assert fitted(micro, with_memory(64)).train.micro_batch_size == "auto"
    shrunk = job_size(micro, with_memory(1.5))
    assert 1 < shrunk.spec["train"]["micro_batch_size"] < 8 and shrunk.demand.memory_bytes <= 1.5 * GIB


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (["model.preset=medium"], "model: a worker needs about .* but the cluster can give a worker 2.0 GiB"),
        (["model.preset=micro", "train.micro_batch_size=32"], "train.micro_batch_size: a worker needs"),
        (["resources.memory=3GiB"], "resources.memory: asks for 3.0 GiB"),
        (["resources={workers: 3, cpus: 1, memory: 1.5GiB}"], "can give a worker 1.0 GiB at most"),
    ],
)
def test_what_no_host_can_hold_is_refused(changes, message):
    with pytest.raises(SpecError, match=message):
        fitted(spec(*changes), with_memory(2, count=2))


def card(gibibytes, capability=8.6):
    return [MachineType(8, 1, "Card", gibibytes * GIB, 1, capability=capability)]


def test_a_run_is_made_to_fit_or_refused_at_once():
    def remedies(gibibytes, *changes):
        train = fitted(spec(*changes), card(gibibytes)).train
        return train.fused_loss, train.activation_checkpointing

    wide = "model.preset=micro", "model.vocab=256000", "train.seq_len=4096"
    assert remedies(80, *wide) == ("auto", False) and remedies(12, *wide) == (True, False)
    assert remedies(32, "model.preset=large") == (True, True)
    for changes, key in (
        (["model.preset=large"], "model"),
        (["model.preset=medium", "train.micro_batch_size=256"], "train.micro_batch_size"),
        (["model.preset=medium", "resources.gpu=0.25"], "resources.gpu"),
    ):
        with pytest.raises(SpecError, match=f"^{key}: a worker needs about"):
            fitted(spec(*changes), card(24))
        assert fitted(spec(*changes), card(24), strict=False).resources.gpu


@pytest.mark.parametrize("gibibytes", [6, 8, 12, 24])
def test_a_micro_batch_leaves_room_for_a_desktop(gibibytes):
    assert job_size(spec("model.preset=mini"), card(gibibytes)).demand.gpu_bytes <= (gibibytes - 2) * GIB


def test_memory_is_planned_for_the_precision_that_the_card_will_take():
    def planned(capability, *changes):
        return job_size(spec("model.preset=micro", *changes), card(24, capability)).demand.gpu_bytes

    assert planned(7.5) == planned(8.6) < planned(6.1) == planned(8.6, "train.precision=fp32")


def test_a_plan_for_a_card_of_unknown_size_is_one_for_24_gib():
    large = spec("recipe=tuned", "model.parameters=1B")
    assumed = outlook_without_a_cluster(large, None)
    assert assumed == outlook_without_a_cluster(large, 24 * GIB)
    assert assumed.worker_bytes < assumed.gpu_bytes and "train.fused_loss" in assumed.remedies
