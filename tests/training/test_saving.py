"""Checkpoints are written while training goes on."""

import json
import threading
from types import SimpleNamespace

import pytest

from raytrain.training import course, loop, saving
from tests.support.service import eventually


def test_a_slow_checkpoint_holds_its_own_steps_state_while_training_goes_on(bench):
    run = bench("checkpoint.every=10", "train.eval_every=20")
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
    assert run.step <= 10 * (saving.MAX_QUEUED + 1)


def test_no_checkpoint_that_was_queued_follows_one_that_failed(bench):
    run = bench("train.eval_every=4", "checkpoint.every=6")
    tried = []

    def fail_late(step, *rest):
        tried.append(step)
        eventually(lambda: run.step >= 9, seconds=30, pause=0.01)
        raise OSError(28, "No space left on device")

    run.save = fail_late
    with pytest.raises(OSError, match="No space"):
        run.train()
    assert tried == [4]


@pytest.mark.parametrize("share, in_the_loop", [(0.25, [False, True]), (0, [True, True])])
def test_the_last_and_one_too_large_to_copy_are_written_by_the_loop(bench, monkeypatch, share, in_the_loop):
    monkeypatch.setattr(saving, "MAX_SHARE_OF_FREE_MEMORY", share)
    run, writers = bench("checkpoint.every=10", "train.eval_every=20"), []
    run.save = lambda step, *rest: writers.append(threading.current_thread())
    run.train()
    assert [writer is threading.current_thread() for writer in writers] == in_the_loop


def test_steps_go_on_while_several_checkpoints_wait_for_the_disk(bench):
    run = bench("checkpoint={every: 4, best: false}")
    save = run.save

    def stalled_save(step, *rest):
        eventually(lambda: run.step == 20, seconds=30, pause=0.01)
        save(step, *rest)

    run.save = stalled_save
    assert run.train().saved == [4, 8, 12, 16, 20]


def with_steps_of(seconds, run, monkeypatch):
    """Each step takes that long by the saver's clock. The disk takes no time."""
    monkeypatch.setattr(saving, "time", SimpleNamespace(monotonic=lambda: seconds * run.step))
    monkeypatch.setattr(saving, "MAX_SHARE_OF_TIME", 1e9)
    monkeypatch.setattr(saving.Saver, "raise_if_failed", lambda saver: saver._wait_for_writes(leaving=0))
    return run


def test_default_checkpoints_go_by_the_time_at_risk(bench, monkeypatch):
    changes = ("train.steps=50", "checkpoint.best=false")
    assert with_steps_of(4, bench(*changes), monkeypatch).train().saved == [16, 32, 48, 50]
    assert with_steps_of(0.001, bench(*changes), monkeypatch).train().saved == [50]


def test_a_slow_run_writes_each_best_step_at_once_and_a_fast_run_only_the_last(bench, monkeypatch):
    assert with_steps_of(2, bench("train.steps=45"), monkeypatch).train().saved == [20, 40, 45]
    assert with_steps_of(0.001, bench("train.steps=45"), monkeypatch).train().saved == [45]


def test_a_best_step_that_waited_is_written_whole_before_the_checkpoint_that_names_it(bench, monkeypatch):
    run = with_steps_of(0.001, bench("train.steps=35"), monkeypatch).train(stop_at=24)
    assert (run.saved, run.best_step) == ([20, 24], 20)
    at_once = bench("train.steps=35").train(stop_at=20)
    for file in at_once.newest().iterdir():
        assert (run.folder / "20" / file.name).read_bytes() == file.read_bytes()


def test_a_run_that_diverges_keeps_its_best_step(bench, monkeypatch):
    run = with_steps_of(0.001, bench("train.steps=100"), monkeypatch)
    monkeypatch.setattr(course, "learning_rate", lambda _, step: 1e-3 if step <= 20 else 1e30)
    with pytest.raises(loop.Diverged):
        run.train()
    assert run.saved == [20]
    assert json.loads((run.newest() / "progress.json").read_text())["bad_steps"] == 0
