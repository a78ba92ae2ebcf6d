"""When a run validates and saves, and that none of it changes a weight."""

import pytest

from raytrain.data.cache.readiness import validation_tokens
from raytrain.spec import load_spec
from raytrain.spec.intervals import validation_interval
from raytrain.training import saving
from tests.support.samples import write_corpus

FULL_VALIDATION = 250_000  # tokens


def validated(run):
    return [record["step"] for record in run.records if "val_loss" in record]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_weights_are_the_same_whatever_the_intervals(bench, monkeypatch, precision):
    base = ("train.steps=40", "model.dropout=0.2", f"train.precision={precision}")
    choices = [
        ["train.log_every=10"],
        ["train.log_every=1", "train.eval_every=1", "checkpoint.every=1"],
        ["train.log_every=7", "train.eval_every=13", "checkpoint.every=11"],
        ["train.log_every=1000", "train.eval_every=1000", "checkpoint.every=1000"],
    ]
    runs = [bench(*base, *choice).train() for choice in choices]
    monkeypatch.setattr(saving.Saver, "is_due", lambda _: True)
    runs.append(bench(*base).train())
    assert len({run.result()[1] for run in runs}) == 1
    assert len({(run.newest() / "optimizer.safetensors").read_bytes() for run in runs}) == 1
    assert len({run.records[-1]["val_loss"] for run in runs}) == 1
    assert runs[-1].saved == list(range(1, 41))


@pytest.mark.parametrize(
    ("steps", "tokens", "interval"),
    [
        (4000, FULL_VALIDATION, 400),
        (300, FULL_VALIDATION, 50),
        (40, FULL_VALIDATION, 50),
        (100, 2000, 10),
        (1000, 2000, 100),
        (100_000, FULL_VALIDATION, 2000),
    ],
)
def test_the_default_interval_follows_the_runs_length(steps, tokens, interval):
    values = {"data": {"sources": ["unread"]}, "train": {"steps": steps, "batch_size": 32, "seq_len": 256}}
    assert validation_interval(load_spec(values).spec, tokens) == interval


@pytest.mark.parametrize("batch_size", [1, 32, 1024])
def test_no_run_spends_most_of_its_time_validating_and_each_that_can_has_a_curve(batch_size):
    values = {"data": {"sources": ["unread"]}, "train": {"steps": 1, "batch_size": batch_size}}
    spec = load_spec(values).spec
    cost_in_steps = FULL_VALIDATION / 3 / spec.tokens_per_step
    for steps in (int(1.3**power) for power in range(60)):
        spec.train.steps = steps
        interval = validation_interval(spec, FULL_VALIDATION)
        assert interval % 10 == 0
        assert cost_in_steps / interval < 0.38
        assert steps // interval <= 75
        assert steps // interval >= 4 or steps < 25 * (cost_in_steps + 3)


def test_a_short_run_has_a_curve(bench):
    run = bench("train.steps=65").train()
    assert validated(run) == [20, 40, 60, 65]
    assert run.resolved.train.eval_every == 20


def test_a_resumed_run_validates_at_the_same_steps(bench):
    assert validated(bench("train.steps=65").train(stop_at=27).train()) == [20, 40, 60, 65]


def test_a_specs_own_intervals_stay_exact(bench):
    run = bench("train.steps=45", "train.eval_every=7", "checkpoint={every: 13, best: false}").train()
    assert validated(run) == [7, 14, 21, 28, 35, 42, 45]
    assert run.saved == [13, 26, 39, 45]


@pytest.mark.parametrize("keep", ["all", 5])
def test_checkpoints_that_are_kept_come_with_each_validation_and_not_by_the_clock(bench, monkeypatch, keep):
    monkeypatch.setattr(saving, "SECONDS_AT_RISK", 0)
    assert bench("train.steps=65", f"checkpoint.keep={keep}").train().saved == [20, 40, 60, 65]


def test_a_run_without_an_end_validates_as_often_as_is_cheap(bench):
    assert (
        bench("train.steps=null", "schedule={kind: constant, warmup: 0}").pinned.spec.train.eval_every == 200
    )


@pytest.mark.parametrize(
    "changes",
    [
        [],
        ["data.validation=0.3"],
        ["data.validation=0.3", "data.validation_bytes=2000"],
        ["data.validation=0.3", "train.eval_batches=3"],
        ["data.validation=[HELD]"],
        ["data.validation=0"],
    ],
    ids=" ".join,
)
def test_the_size_of_a_validation_is_known_before_the_run_starts(bench, tmp_path, changes):
    held_out = write_corpus(tmp_path / "held.txt", 30, seed=1)
    run = bench(*(change.replace("HELD", str(held_out)) for change in changes))
    scored = sum(source.targets for source in run.cache.loader(run.pinned).validation())
    assert validation_tokens(run.cache.layout, run.pinned.spec, run.pinned.plan) == pytest.approx(
        scored, rel=0.3
    )


def test_it_does_not_depend_on_how_much_of_a_long_source_is_cached(bench, tmp_path):
    run = bench(f"data.sources=[{{path: {tmp_path / 'corpus.txt'}, shuffle_window: 1000}}]")
    assert validation_tokens(run.cache.layout, run.pinned.spec, run.pinned.plan) == 1_000_000
