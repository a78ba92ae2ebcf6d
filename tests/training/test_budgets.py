"""Budgets in time and in epochs, with no Ray. The clock is a made-up one, so no test is timed."""

import random
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch

from raytrain.errors import SpecError
from raytrain.spec import parse_spec
from raytrain.spec.budgets import cut_before_its_decay, with_expected_tokens
from raytrain.spec.overrides import with_override
from raytrain.training.course import TimedCourse
from raytrain.training.process_group import ProcessGroup
from raytrain.types.token_flags import NOT_A_TARGET
from raytrain.utils.timesheet import TimeSheet
from tests.support.samples import chats, tiny_spec, tiny_values, write_corpus, write_records


class SteppedSheet(TimeSheet):
    """Each step takes the time that a function of its number gives."""

    def __init__(self, run, seconds_of):
        super().__init__()
        self._run, self._seconds_of = run, seconds_of

    def totals(self):
        return {"steps": sum(map(self._seconds_of, range(1, self._run.step + 1)))}


def timed(bench, *overrides, seconds_of=lambda step: 1.0):
    run = bench("train.time=40s", "schedule.warmup=10%", "train.sample_tokens=0", *overrides)
    run.timesheet = SteppedSheet(run, seconds_of)
    return run


def test_a_timed_run_uses_its_time_and_ends_on_its_last_rate_across_a_stop(bench):
    def seconds_of(step):
        return 3.0 if step == 1 else 0.5 if step < 20 else 1.0

    run = timed(bench, "recipe=tuned", seconds_of=seconds_of).train(stop_at=25).train()
    assert run.finished
    assert run.timesheet.totals()["steps"] == pytest.approx(40, abs=1)
    assert run.values("step") == list(range(1, run.expected[-1] + 1))
    assert run.values("lr")[-1] < 0.05 * max(run.values("lr"))
    assert max(run.values("lr")) == run.resolved.optimizer.lr

    again = timed(
        bench, "recipe=tuned", f"train.pace={[list(each) for each in run.pace]}", seconds_of=lambda _: 9
    )
    again.pinned.spec.train.eval_every = run.pinned.spec.train.eval_every
    assert again.train().result() == run.result()


class Listener:
    def __init__(self):
        self.timesheet = self
        self.seconds = 0.0

    def totals(self):
        return {"steps": self.seconds}

    on = staticmethod(TimeSheet().on)
    expect = keep_pace = log = staticmethod(lambda _: None)


def simulated(spec, seconds_of, saved=None, step=0):
    """The rates of a run's steps, the time that they took, and its clock."""
    listener = Listener()
    course = TimedCourse(spec, step, saved, listener, ProcessGroup(), torch.device("cpu"))
    rates = []
    while step < course.last_step:
        step += 1
        rates.append(course.learning_rate(step))
        listener.seconds += seconds_of(listener.seconds)
        if step == course.last_step:
            course.finish()
        elif course.is_revision_due(step):
            course.revise(step)
    return rates, listener.seconds, course.progress()["clock"]


@pytest.mark.parametrize("seed", range(20))
def test_whatever_the_machine_does_the_time_is_kept_and_the_pace_repeats_the_rates(seed):
    rng = random.Random(seed)
    usual = rng.uniform(0.02, 0.2)
    slowdowns = [rng.choice([0.3, 1, 1, 2.5]) for _ in range(8)]
    schedule = rng.choice(["{kind: wsd, warmup: 20}", "{warmup: 5%}", "{kind: linear, warmup: 0}"])
    spec = tiny_spec("unread", overrides=["train.time=60", f"schedule={schedule}"])
    rates, seconds, clock = simulated(
        spec, lambda now: usual * slowdowns[int(now / 8)] * rng.uniform(0.7, 1.3)
    )
    assert 59 < seconds < 61
    peak = rates.index(max(rates))
    assert all(later <= earlier + 1e-7 for earlier, later in pairwise(rates[peak:]))
    assert rates[-1] == pytest.approx(spec.schedule.min_lr, abs=0.1 * spec.optimizer.lr)
    repeated = parse_spec(with_override(spec.to_json(), ("train", "pace"), clock["pace"]))
    assert simulated(repeated, lambda _: 1.0)[0] == rates


def test_a_fork_with_more_time_counts_its_parents_and_decays_anew():
    parent = tiny_spec("unread", overrides=["train.time=30", "schedule.warmup=0"])
    rates, _, clock = simulated(parent, lambda _: 0.1)
    fork = tiny_spec("unread", overrides=["train.time=60", "schedule.warmup=0"])
    more_rates, seconds, _ = simulated(fork, lambda _: 0.1, clock, len(rates))
    assert seconds == pytest.approx(30, abs=0.2)
    assert more_rates[0] == pytest.approx(rates[len(rates) // 2], rel=0.05)


def test_a_time_that_is_too_short_for_the_warmup_fails_in_its_first_steps(bench):
    run = timed(bench, "schedule.warmup=500")
    with pytest.raises(SpecError, match=r"40s is too short for a warm-up of 500 steps.*40 steps"):
        run.train()
    assert run.step == 8


def test_a_timed_spec_gets_the_defaults_of_the_tokens_that_it_is_expected_to_take():
    values = {"recipe": "tuned", "data": {"sources": ["unread"]}}
    spec = parse_spec(values | {"train": {"time": "5m"}})
    settled = with_expected_tokens(parse_spec(spec.to_json()), 2_000_000)
    alike = parse_spec(values | {"train": {"tokens": "2M"}})
    assert not settled.is_budget_open
    assert (settled.train.batch_size, settled.optimizer) == (alike.train.batch_size, alike.optimizer)
    assert settled.schedule.warmup == pytest.approx(20 / alike.train.steps, rel=0.05)
    assert settled.schedule.decay_start == 0.3


def test_a_change_to_a_timed_spec_drops_its_pace_and_a_label_does_not():
    values = tiny_spec("unread", overrides=["train.time=60", "train.pace=[[1, 0, 50]]"]).to_json()
    assert parse_spec(with_override(values, ("note",), "again")).last_step == 50
    assert not parse_spec(with_override(values, ("model", "layers"), 2)).has_a_last_step


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"time": "5m", "steps": 9}}, "train.steps and train.time are two"),
        ({"train": {"epochs": 1, "tokens": 900}}, "train.tokens and train.epochs are two"),
        ({"train": {"epochs": 0}}, "expected a number above 0"),
        ({"train": {"time": "soon"}}, "such as 90m"),
        ({"train": {"time": 9}, "schedule": {"decay_steps": 100}}, "a share of the time"),
        ({"train": {"steps": 9, "pace": [[1, 0, 9]]}}, "what train.time came to"),
        ({"train": {"time": 9, "pace": [[5, 0, 9], [4, 0, 9]]}}, "must rise"),
        (
            {
                "train": {"epochs": 1},
                "data": {"sources": [{"path": "a", "weight": 1}, {"path": "b", "weight": 2}]},
            },
            "give no weights",
        ),
    ],
)
def test_a_budget_that_cannot_be_kept_is_refused(changes, message):
    with pytest.raises(SpecError, match=message):
        parse_spec(tiny_values("unread") | changes)


def test_a_share_of_the_whole_run_stays_one_when_the_spec_is_stored():
    spec = tiny_spec("unread", overrides=["schedule={kind: wsd, warmup: 0, decay_steps: 100%}"])
    assert parse_spec(spec.to_json()).schedule.decay_window(20) == (0, 20)


@pytest.mark.parametrize("workers", [1, 3])
def test_epochs_train_on_each_sequence_of_each_source_exactly_that_often(bench, tmp_path, workers):
    sources = write_corpus(tmp_path / "a.txt", 23, seed=1), write_records(tmp_path / "b.jsonl", chats(41))
    run = bench(
        f"data.sources={list(map(str, sources))}", "train.epochs=3", "train.batch_size=7", "train.seq_len=192"
    )
    spec = run.pinned.spec
    assert spec.train.samples % 7
    loaders = [run.cache.loader(run.pinned, rank, workers) for rank in range(workers)]
    rows = np.concatenate([each.batch(step) for step in range(1, spec.last_step + 1) for each in loaders])
    trained = Counter(row.tobytes() for row in rows if (row < NOT_A_TARGET).any())
    layouts = [run.cache.layout(source.key) for source in run.pinned.plan.sources]
    assert set(trained.values()) == {3}
    assert len(trained) == sum(
        (sum(shard.train_tokens for shard in each.shards) - 1) // 192 for each in layouts
    )


def test_the_last_batch_of_the_last_epoch_is_averaged_over_its_own_targets(bench):
    run = bench("train.epochs=0.1", "train.batch_size=9", "optimizer.lr=0").train()
    assert run.pinned.spec.train.samples % 9
    assert run.records[-1]["loss"] == pytest.approx(run.records[0]["loss"], abs=0.2)
    assert run.records[-1]["epoch"] == 0.1


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (
            ["stop.steps=100", "schedule.kind=wsd"],
            "step 100 of 1,000, before the decay of its learning rate begins",
        ),
        (["stop.tokens=64k"], "step 500 of 1,000, before the decay of its learning rate is over"),
        (["stop.time=60"], "at about step 600 of 1,000"),
        (["stop.time=200"], None),
        (["stop.steps=100", "schedule.kind=constant"], None),
    ],
)
def test_a_stop_before_the_decay_is_told(overrides, words):
    told = cut_before_its_decay(tiny_spec("unread", overrides=["train.steps=1000", *overrides]), 1280)
    assert words in told if words else told is None
