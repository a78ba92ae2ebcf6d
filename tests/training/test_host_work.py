"""What the host does beside a step: it must hold up neither that run's steps nor a neighbour's."""

import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import groupby

import numpy as np
import pytest
import torch

from raytrain.training import plan, turns
from raytrain.training.building import build_learner
from raytrain.training.fast import graphs
from raytrain.training.process_group import ProcessGroup
from raytrain.training.saving import Saver
from raytrain.training.step import Learner
from tests.support import graph_stand_in
from tests.support.samples import tiny_spec, without_clock
from tests.support.service import eventually

GRAPHED = "train.cuda_graph=true"


@pytest.fixture
def graph_on_the_cpu(monkeypatch):
    monkeypatch.setattr(graphs, "record", graph_stand_in.record)
    monkeypatch.setattr(plan, "why_impossible", lambda *_: None)


@pytest.mark.usefixtures("graph_on_the_cpu")
@pytest.mark.parametrize("change", ["train.fused_loss=false", "train.precision=fp16"])
def test_a_graphed_run_has_the_plain_runs_records_and_checkpoints(bench, change):
    changes = (change, "train.log_every=3", "train.eval_every=8", "checkpoint.every=5")
    graphed = bench(*changes, GRAPHED).train(stop_at=11).train()
    plain = bench(*changes).train(stop_at=11).train()
    assert graphed.resolved.train.cuda_graph is True
    assert graphed.saved == plain.saved
    for ours, expected in zip(without_clock(graphed.records), without_clock(plain.records), strict=True):
        assert ours == pytest.approx(expected, rel=1e-3)


@pytest.mark.usefixtures("graph_on_the_cpu")
def test_a_record_is_read_only_once_the_next_step_is_queued_and_before_its_checkpoint(bench):
    run = bench(GRAPHED, "train.log_every=5", "train.eval_every=100", "checkpoint.every=10")
    read_at = {}
    recorded_before_saving = []
    run.record = lambda record: read_at.update({record["step"]: run.step})
    run.save = lambda step, *_: recorded_before_saving.append(step in read_at)
    run.train()
    assert read_at == {1: 2, 5: 6, 10: 11, 15: 16, 20: 20}
    assert recorded_before_saving == [True, True]


@pytest.mark.parametrize("activity", ["validation", "samples"])
def test_a_neighbour_takes_its_steps_in_the_middle_of_a_validation_or_a_sample(bench, monkeypatch, activity):
    spec = tiny_spec("unread", overrides=["model.vocab=257"])
    neighbour = build_learner(spec, 256, torch.device("cpu"), ProcessGroup())
    batch = np.zeros((4, 33), np.int64)
    run = bench("train.steps=2", "train.sample_tokens=2")
    losses = []

    def step_the_neighbour(*_):
        if run.timesheet._current == activity:
            losses.append(threads.submit(neighbour.step, 1, batch, 1e-3).result(timeout=30)[0])

    build = Learner.__init__

    def build_with_a_hook(learner, *arguments):
        build(learner, *arguments)
        learner.model.get_input_embeddings().register_forward_hook(step_the_neighbour)

    monkeypatch.setattr(Learner, "__init__", build_with_a_hook)
    with ThreadPoolExecutor(1) as threads:
        run.train()
    assert len(losses) >= 2
    assert losses[-1] < losses[0]


def test_no_step_waits_for_the_tokenizer_of_a_sample(bench):
    run = bench()
    run.sample_at = (2,)
    definition = run.tokenizer_definition()
    is_far_on = threading.Event()
    run.record = lambda record: record["step"] == 15 and is_far_on.set()
    run.tokenizer_definition = lambda: is_far_on.wait(30) and definition
    assert 15 <= min(run.train().samples) <= max(run.samples) == 20


def test_the_timesheet_has_each_activity_and_the_records_agree_with_it(bench):
    run = bench("train.eval_every=5", "train.log_every=1").train()
    seconds = run.timesheet.totals()
    assert seconds.keys() == {"starting", "steps", "validation", "checkpoints", "samples"}
    by_records = sum(record["step_ms"] - record["checkpoint_ms"] for record in run.records) / 1000
    assert 0 < by_records <= 1.01 * seconds["steps"]


@pytest.mark.usefixtures("graph_on_the_cpu")
@pytest.mark.parametrize("wait", ["tokens", "the disk", "a validation"])
def test_a_graphed_run_that_waits_has_given_up_its_turn(bench, monkeypatch, wait):
    run = bench(GRAPHED, "train.log_every=100", "train.eval_every=15", "checkpoint.every=8")
    loader = run.cache.loader(run.pinned)
    run.cache.loader = lambda _: loader
    was_held = []

    def noting(function, is_waiting=lambda *_: True):
        def call(*arguments, **options):
            if is_waiting(*arguments):
                was_held.append(turns._turn.locked())
            return function(*arguments, **options)

        return call

    if wait == "tokens":
        loader.is_at_hand = lambda step: step % 5 != 0
        loader.batch = noting(loader.batch, lambda step: step % 5 == 0)
    elif wait == "the disk":
        monkeypatch.setattr(Saver, "snapshot", noting(Saver.snapshot))
    else:
        loader.validation = noting(loader.validation)
    run.train()
    assert len(was_held) >= 2
    assert not any(was_held)
    assert not turns._turn.locked()


def test_no_run_keeps_its_turn_while_another_waits_for_one():
    order = []

    def take_steps(name):
        with turns.Turn(is_needed=True) as turn:
            for _ in range(3 * turns.MAX_STEPS):
                turn.take_for_a_step()
                if len(order) < 4 * turns.MAX_STEPS:
                    eventually(turns._next_in_line.locked, seconds=30, pause=0.001)
                order.append(name)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(take_steps, "ab"))
    assert [len(list(steps)) for _, steps in groupby(order)][:4] == [turns.MAX_STEPS] * 4
