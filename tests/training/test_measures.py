"""What a record holds beside the loss, and the samples."""

import time

import pytest
import torch

from raytrain.diagnose.report import diagnose
from raytrain.diagnose.trail import Trail
from raytrain.metrics import METRICS, latest
from raytrain.training.building import build_learner
from raytrain.training.devices import peak_tflops
from raytrain.training.objectives.token_metrics import TokenMetrics
from raytrain.training.process_group import ProcessGroup


@pytest.mark.parametrize("fused", [True, False])
def test_accuracy_and_entropy_are_those_of_the_steps_own_logits(bench, fused):
    run = bench("model.config.initializer_range=0.5", f"train.fused_loss={fused}").train()
    model = build_learner(run.pinned.spec, 256, torch.device("cpu"), ProcessGroup()).model
    rows = torch.from_numpy(run.cache.loader(run.pinned).batch(1))
    logits, first = model(rows[:, :-1]).logits, run.records[0]
    assert first["accuracy"] == (logits.argmax(2) == rows[:, 1:]).float().mean()
    assert first["entropy"] == pytest.approx(
        torch.distributions.Categorical(logits=logits).entropy().mean().item()
    )
    assert run.records[-1]["accuracy"] > first["accuracy"]


def test_a_model_that_prefers_no_token_is_not_always_right(bench):
    assert bench("model.config.initializer_range=0.0").train().records[0]["accuracy"] < 0.05


def test_the_parts_add_up_and_what_was_not_measured_is_absent(bench):
    run = bench("checkpoint.every=10", "train.log_every=5", "train.eval_every=20").train()
    for record in run.records:
        parts = [record[f"{name}_ms"] for name in ("data", "compute", "optimizer", "checkpoint")]
        assert sum(parts) == pytest.approx(record["step_ms"], rel=0.01) and min(parts[:3]) > 0
        assert record.keys() <= METRICS.keys() and not record.keys() & {"mfu", "compile_seconds"}
    assert [record["step"] for record in run.records if record["checkpoint_ms"]] == [15]


def test_the_epoch_counts_passes_over_the_text(bench, tmp_path):
    epoch = bench("data.validation=0").train().records[-1]["epoch"]
    assert epoch == pytest.approx(20 * 128 / (tmp_path / "corpus.txt").stat().st_size, rel=0.02)


def test_samples_and_glances_change_no_number(bench, monkeypatch):
    dropout = "model.config.attention_dropout=0.3"
    sampled = bench(dropout, "train.sample_prompt=The miller")
    sampled.sample_at = (3, 11)
    assert sampled.train().samples.keys() == {3, 11, 20}
    assert all(text.startswith("The miller") and len(text) > 10 for text in sampled.samples.values())
    monkeypatch.setattr(TokenMetrics, "keep", lambda *_: None)
    plain = bench(dropout, "train.sample_tokens=0").train()
    assert not plain.samples and plain.values("loss") == sampled.values("loss")
    assert plain.result()[1] == sampled.result()[1]


def test_slow_batches_are_found(bench):
    run = bench()
    loader = run.cache.loader(run.pinned)
    batch, run.cache.loader = loader.batch, lambda _: loader
    loader.batch = lambda step: time.sleep(0.1) or batch(step)
    records = run.train().records
    trail = Trail(records=records, latest=latest(records), train_records=20, end="finished")
    assert "waiting_on_data" in [finding.code for finding in diagnose(trail).findings]


@pytest.mark.parametrize(
    "name, peak",
    [
        ("NVIDIA H100 80GB HBM3", 989),
        ("NVIDIA A100-SXM4-40GB", 312),
        ("NVIDIA L4", 121),
        ("NVIDIA A10G", None),
    ],
)
def test_a_gpus_peak_goes_by_whole_words_of_its_name(name, peak):
    assert peak_tflops(name) == peak
