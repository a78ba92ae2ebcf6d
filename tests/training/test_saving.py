"""Checkpoints are written while training goes on."""

import threading

import pytest

from raytrain.training import checkpoints
from tests.support.service import eventually


def test_a_slow_checkpoint_holds_its_own_steps_state_while_training_goes_on(bench):
    run = bench("checkpoint.every=10")
    save = run.save

    def slow_save(step, *rest):
        eventually(lambda: run.step >= min(step + 5, 20), seconds=30)
        save(step, *rest)

    run.save = slow_save
    stopped = bench().train(stop_at=10)
    assert run.train().saved == [10, 20]
    for name in ("model.safetensors", "optimizer.safetensors"):
        assert (run.folder / "10" / name).read_bytes() == (stopped.newest() / name).read_bytes()


def test_a_failed_write_ends_the_attempt(bench):
    run = bench("train.steps=100000", "checkpoint.every=10")

    def full_disk(step, *rest):
        raise OSError(28, "No space left on device")

    run.save = full_disk
    with pytest.raises(OSError, match="No space"):
        run.train()
    assert run.step <= 20


@pytest.mark.parametrize("share, in_the_loop", [(0.25, [False, True]), (0, [True, True])])
def test_the_last_and_one_too_large_to_copy_are_written_by_the_loop(bench, monkeypatch, share, in_the_loop):
    monkeypatch.setattr(checkpoints, "MAX_SHARE_OF_FREE_MEMORY", share)
    run, writers = bench("checkpoint.every=10"), []
    run.save = lambda step, *rest: writers.append(threading.current_thread())
    run.train()
    assert [writer is threading.current_thread() for writer in writers] == in_the_loop
