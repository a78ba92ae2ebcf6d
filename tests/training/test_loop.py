"""The loop, with no Ray."""

import math

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from raytrain.data.tokenizers.store import bytes_tokenizer
from raytrain.training import loop
from raytrain.training.building import build_learner
from raytrain.training.checkpoints import TrainingState
from raytrain.training.inference.sampling import sample
from raytrain.training.optim.schedules import learning_rate
from raytrain.training.process_group import ProcessGroup
from tests.support.samples import tiny_spec


def test_the_last_step_is_logged_validated_and_saved(bench):
    run = bench("train.steps=23", "train.log_every=10", "train.eval_every=15", "checkpoint.every=20").train()
    assert run.finished and run.values("step") == [1, 10, 15, 20, 23] and run.saved == [15, 20, 23]
    assert [record["step"] for record in run.records if "val_loss" in record] == [15, 23]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_stopped_run_resumes_bit_for_bit_with_dropout(bench, precision):
    changes = ("model.config.attention_dropout=0.3", f"train.precision={precision}")
    stopped = bench(*changes).train(stop_at=7)
    assert not stopped.finished and stopped.saved == [7]
    torch.manual_seed(123)
    assert stopped.train().result() == bench(*changes).train().result() != bench(changes[1]).train().result()


def test_accumulation_is_normalised_for_the_whole_step(bench):
    whole, uneven = (bench("train.batch_size=7", f"train.micro_batch_size={size}").train() for size in (7, 3))
    for name in ("loss", "grad_norm"):
        assert uneven.values(name) == pytest.approx(whole.values(name), rel=1e-4)


def test_it_is_the_textbook_loop(bench):
    run = bench("optimizer.clip=0.5", "optimizer.weight_decay=0").train()
    spec, loader = run.pinned.spec, run.cache.loader(run.pinned)
    model, losses = build_learner(spec, 256, torch.device("cpu"), ProcessGroup()).model, []
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.95), weight_decay=0)
    for step in range(1, 21):
        rows = torch.from_numpy(loader.batch(step))
        loss = model(rows, labels=rows).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.param_groups[0]["lr"] = learning_rate(spec, step)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    assert run.values("loss") == pytest.approx(losses, rel=1e-4)


def test_the_rate_warms_up_and_decays_and_a_warm_up_may_outlast_the_run():
    spec = tiny_spec(
        "x", overrides=["train.steps=110", "schedule={warmup: 10, min_lr: 0.2}", "optimizer.lr=1"]
    )
    assert [learning_rate(spec, step) for step in (1, 6, 11, 61, 110)] == pytest.approx(
        [0, 0.5, 1, 0.6, 0.2], abs=1e-3
    )
    assert learning_rate(tiny_spec("x", overrides=["schedule.warmup=100", "optimizer.lr=1"]), 20) == 0.19


def test_stock_transformers_gives_the_trainers_logits(bench, tmp_path):
    run = bench()
    learner, batch = (
        build_learner(run.pinned.spec, 256, torch.device("cpu"), ProcessGroup()),
        run.cache.loader(run.pinned).batch(1),
    )
    for step in range(1, 6):
        learner.step(step, batch, 1e-3)
    TrainingState.of(learner, {}, 5, None).write(tmp_path)
    rows = torch.from_numpy(batch)
    assert torch.equal(
        AutoModelForCausalLM.from_pretrained(tmp_path)(rows).logits, learner.model.eval()(rows).logits
    )


def test_a_greedy_sample_is_what_transformers_generates(bench):
    run = bench("train.steps=150").train()
    for name, text in bytes_tokenizer().files.items():
        (run.newest() / name).write_text(text)
    ids = AutoModelForCausalLM.from_pretrained(run.newest()).generate(
        torch.tensor([[*b"The "]]), max_new_tokens=25
    )
    text = sample(run.newest(), "The ", tokens=80, temperature=0, seed=None)  # past the context, too
    assert text.startswith(bytes(ids[0, 4:].tolist()).decode()) and len(text) > 70


def test_validation_is_reported_for_each_source_and_per_byte(bench, tmp_path):
    (tmp_path / "digits.txt").write_text("0123456789" * 500)
    last = bench(f"data.sources.1={tmp_path / 'digits.txt'}").train().records[-1]
    parts = sorted((last["val_loss/corpus.txt"], last["val_loss/digits.txt"]))
    assert parts[0] < last["val_loss"] < parts[1]
    assert last["val_bpb/digits.txt"] == pytest.approx(last["val_loss/digits.txt"] / math.log(2))


def test_a_loss_that_stays_nan_fails_and_spoils_no_checkpoint(bench):
    run = bench("optimizer.lr=1e30", "checkpoint.every=1")
    with pytest.raises(loop.Diverged, match="since step"):
        run.train()
    assert all(weight.isfinite().all() for weight in load_file(run.newest() / "model.safetensors").values())


def test_without_a_compiler_it_trains_uncompiled_and_says_so(bench, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    run = bench("train.compile=true").train()
    assert run.finished and run.resolved.train.compile is False
    assert "no C++ compiler" in run.lines[-1]
