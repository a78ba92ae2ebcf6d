"""The ladder through a real service, with faults planted on it. It uses a GPU where there is one."""

import json
from itertools import count
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.service import Service, eventually

PLANTED = {"PYTHONPATH": str(Path(__file__).parents[1] / "support/planted")}
GPUS = min(1, torch.cuda.device_count())
_widths = count(72, 8)


@pytest.fixture(scope="module")
def _planted_service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("proofs")
    with Service(folder, env=PLANTED | {"PLANTED": str(folder / "planted.json")}) as service:
        service.up("--cpus", 2, "--gpus", GPUS).cli("settings", "--proof", "always")
        yield service


@pytest.fixture
def service(_planted_service):
    plant(_planted_service)
    yield _planted_service
    _planted_service.client.change_settings(hang_seconds=900)
    _planted_service.clear()


def plant(service, **faults):
    (service.folder / "planted.json").write_text(json.dumps(faults))


def new_shape():
    """One that has no proof yet. On a GPU, only a long run gets one."""
    on_a_gpu = ["resources.gpu=1", "train.steps=1200", "train.deterministic=true", "train.cuda_graph=false"]
    return f"model.ffn={next(_widths)}", "checkpoint.every=5", *(on_a_gpu if GPUS else ())


def fused_loss(run):
    return run.fast_paths[0]


def children(service):
    return service.processes("fast.trials")


def test_a_sweep_pays_for_one_proof(service):
    shape, seen = new_shape(), set()
    runs = [service.submit(*shape, f"train.seed={seed}") for seed in range(3)]

    def all_have_ended():
        seen.update(child.pid for child in children(service))
        return all(service.client.show(run).state.is_final for run in runs)

    eventually(all_have_ended)
    (path,) = {fused_loss(service.finish(run)) for run in runs}
    assert len(seen) == 1 and not children(service) and not path.failed
    assert GPUS or (path.used and path.reason.startswith("proved, with gradients within"))
    assert str(path) in service.log(runs[2]) and "Fast paths" in service.cli("show", runs[2]).stdout
    assert service.json("show", runs[0])["peak_bytes"] > 10**6


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "its gradient of model.embed_tokens.weight is off by 0.1 of its length"),
        ("crash", "it crashed: Segmentation fault"),
        ("hang", "it hung: no answer for"),
        ("memory", "it ran out of memory"),
    ],
)
def test_a_rung_with_a_fault_is_left_out_at_no_cost(service, fault, reason):
    plant(service, always=fault)
    service.client.change_settings(hang_seconds=10 if fault == "hang" else 900)
    run = service.finish(service.submit(*(shape := new_shape())))
    assert run.attempts == 1 and not fused_loss(run).used and fused_loss(run).reason.startswith(reason)
    assert f"train.fused_loss is off: {reason}" in service.log(run.id) and not children(service)
    assert service.result(run.id) == service.result(service.submit(*shape, "train.fused_loss=false"))


@pytest.mark.skipif(GPUS, reason="a GPU may find the rung no faster")
@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("error", "an illegal memory access"),
        ("crash", "its worker crashed: Segmentation fault"),
        ("hang", "it hung"),
    ],
)
def test_after_a_later_fault_the_run_goes_on_a_rung_lower_in_a_new_worker(service, fault, reason):
    plant(service, later=fault)
    service.client.change_settings(hang_seconds=10 if fault == "hang" else 900)
    run = service.finish(service.submit(*(shape := new_shape())))
    first, second = run.history
    assert first.outcome == "interrupted" and second.first_step >= 5 and reason in first.detail
    assert not psutil.pid_exists(first.workers[0].pid) and fused_loss(run).failed
    plain = service.finish(service.submit(*shape))
    assert plain.attempts == 1 and f"run {run.id} had a fault on it" in fused_loss(plain).reason
    losses = [[record["loss"] for record in service.client.metrics(each.id)] for each in (run, plain)]
    assert losses[0] == pytest.approx(losses[1], abs=1e-4)


def test_a_path_that_the_spec_turns_on_fails_loudly_and_its_worker_is_not_used_again(service):
    plant(service, later="error")
    run = service.client.wait(service.submit(*new_shape(), "train.fused_loss=true"))
    assert (run.state, run.attempts) == ("failed", 1) and "the spec turns on train.fused_loss" in run.reason
    eventually(lambda: not psutil.pid_exists(run.workers[0].pid))


def test_a_cancel_ends_a_proof_that_hangs(service):
    plant(service, always="hang")
    run = service.submit(*new_shape())
    service.until(run, lambda current: current.reason == "proving fused loss")
    service.client.cancel(run)
    eventually(lambda: not children(service))


@pytest.mark.skipif(GPUS, reason="torch must be unable to use a card")
def test_a_card_that_torch_cannot_use_is_drained_at_once(tmp_path):
    """The driver is a stand-in, and torch's refusal is real."""
    with Service(tmp_path, env=PLANTED | {"PLANTED_CARDS": "1"}) as service:
        run = service.up("--cpus", 1, "--gpus", 2).client.wait(service.submit("resources={}"))
        assert [attempt.outcome for attempt in run.history] == ["interrupted", "failed"]
        assert "cannot be used" in run.reason and f"torch {torch.__version__} is built" in run.reason
        eventually(lambda: [each.state for each in service.client.status().workers][:2] == ["drained"] * 2)
        assert "gpu:1 of" in service.cli("status").stderr + service.cli("status").stdout
        assert service.finish(service.submit("resources={}")).workers[0].device == "cpu"
        service.cli("drain", service.client.status().workers[0].host, "--gpu", 1, "--undo")
        eventually(
            lambda: [each.state for each in service.client.status().workers][:2] == ["drained", "idle"]
        )
