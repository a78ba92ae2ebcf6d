"""A service under a cgroup's cap of 3.13 GB."""

import pytest

from tests.support.cgroups import memory_cap
from tests.support.service import ENDLESS, LONG, Service, held

GREEDY = """
import pathlib, torch

def build(marker):
    if not pathlib.Path(marker).exists():
        pathlib.Path(marker).touch()
        held = [bytearray(b"x") * 2**26 for _ in range(100)]
    return lambda logits, targets: torch.nn.functional.cross_entropy(logits, targets, reduction="none")
"""
# 72 million parameters: they fit, but a second copy of them with their moments does not.
LARGE = ("model={layers: 5, hidden: 1024, heads: 8, ffn: 3328}", "train.batch_size=1", "train.steps=3")


@pytest.fixture(scope="module")
def capped(tmp_path_factory):
    with memory_cap(3.13e9) as cap, Service(tmp_path_factory.mktemp("capped"), prefix=cap.prefix) as service:
        yield service.up("--cpus", 2, "--gpus", 0)


def test_a_run_that_can_never_fit_is_refused_with_both_sizes(capped):
    refusal = capped.cli("submit", capped.spec, "model={preset: medium}", code=2).stderr
    assert "a worker needs about 5." in refusal
    assert "can give a worker 1.9 GiB at most" in refusal


def test_a_run_waits_for_memory_though_a_core_is_free(capped):
    capped.reach(first := capped.submit(ENDLESS, "resources.memory=1.5GiB"), 1)
    second = capped.until(capped.submit(), lambda run: run.place)
    assert second.reason == "next in line: waiting for 0.6 GiB of memory"
    assert "1 of 2 cores, 1.5 of 1.9 GiB" in capped.cli("status").stdout
    capped.client.cancel(first)
    capped.finish(second.id)


def test_a_checkpoint_takes_no_second_copy_that_would_pass_the_cap(capped):
    run = capped.finish(
        capped.submit(*LARGE, "checkpoint.every=1", "data.validation=0", "optimizer.name=adamw")
    )
    assert run.attempts == 1


def test_a_kill_for_memory_is_named_costs_no_retry_and_spares_the_neighbour(capped, undisturbed):
    (code := capped.folder / "code").mkdir()
    (code / "greedy.py").write_text(GREEDY)
    loss = f"loss={{factory: 'code/greedy.py:build', options: {{marker: {capped.folder}/once}}}}"
    with held():
        capped.reach(neighbour := capped.submit(*LONG), 1)
        greedy = capped.submit(loss)
        capped.until(greedy, lambda run: run.history and run.history[0].outcome)
    first, second = capped.finish(greedy).history
    assert first.outcome == "out_of_memory"
    assert second.outcome == "finished"
    assert f"{first.workers[0].host} ran out of memory and killed its worker" in first.detail
    assert "1.2 GiB reserved instead of 0.6 GiB" in first.detail
    assert capped.result(neighbour) == undisturbed
    assert capped.client.show(neighbour).attempts == 1
