"""Schedules, optimizers, precisions, scoring and endings, with no Ray."""

import json
import math

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from raytrain.spec import cost
from raytrain.spec.sections.optimizer import ALGORITHMS, Algorithm
from raytrain.training import loop
from raytrain.training.building import build_learner
from raytrain.training.optim.loss_scaling import LossScaleConfig, LossScaler
from raytrain.training.optim.muon import HeadMuon, Muon
from raytrain.training.optim.schedules import learning_rate
from raytrain.training.process_group import ProcessGroup
from tests.support.samples import tiny_spec, write_corpus


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("kind: constant", {5: 0.5, 10: 1, 99: 1}),
        ("kind: linear", {10: 1, 55: 0.6}),
        ("kind: wsd", {89: 1, 90: 1, 95: 0.6}),
        ("kind: wsd, decay: 1-sqrt, decay_steps: 40%", {60: 1, 70: 0.6}),
        ("kind: wsd, decay_start: 0.5", {50: 1, 75: 0.6}),
        ("kind: cosine, decay_start: 20, decay_steps: 40", {19: 1, 40: 0.6, 60: 0.2, 99: 0.2}),
        ("kind: linear, decay_to: 0", {55: 0.5, 82: 0.2, 95: 0.2}),
    ],
)
def test_the_rate_after_so_many_steps(schedule, rates):
    section = f"schedule={{warmup: 0.1, min_lr: 0.2, {schedule}}}"
    spec = tiny_spec("x", overrides=["train.steps=100", "optimizer.lr=1", section])
    assert {done: learning_rate(spec, done + 1) for done in rates} == pytest.approx(rates)


def test_muon_takes_the_steps_of_torchs_and_can_skip_one():
    torch.manual_seed(0)
    ours = [torch.nn.Parameter(torch.randn(shape)) for shape in ((24, 64), (64, 24), (24, 64))]
    theirs, first = ([torch.nn.Parameter(each.detach().clone()) for each in ours] for _ in range(2))
    muon = Muon([{"params": ours, "weight_decay": 0.1}], lr=0.01, momentum=0.95, bf16=False)
    reference = torch.optim.Muon(theirs, lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw")
    for step in range(6):
        for one, other in zip(ours, theirs, strict=True):
            one.grad = torch.full_like(one, math.nan) if step == 3 else torch.randn_like(one)
            other.grad = one.grad.clone()
        muon.found_inf = torch.tensor(float(step == 3))
        muon.step()
        if step != 3:
            reference.step()
    for one, other, start in zip(ours, theirs, first, strict=True):
        assert (one - other).norm() < 0.03 * (other - start).norm()  # torch's works in bf16


def head_after(gradients, rows=300):
    """A gradient of None is a bad one."""
    weight = torch.nn.Parameter(torch.ones(rows, 16))
    muon = HeadMuon([{"params": [weight], "weight_decay": 0.1}], lr=0.01, eps=1e-12)
    for gradient in gradients:
        weight.grad = torch.full_like(weight, math.nan) if gradient is None else gradient.clone()
        muon.found_inf = torch.tensor(float(gradient is None))
        muon.step()
    return weight.detach()


@pytest.mark.parametrize("rank", [1, 5, 16])
def test_the_heads_first_step_is_muons_on_rows_of_one_size(rank):
    torch.manual_seed(0)
    gradient = torch.randn(300, rank) @ torch.randn(rank, 16) * torch.logspace(-6, 0, 300)[:, None]
    weight = torch.nn.Parameter(torch.ones(300, 16))
    weight.grad = gradient / gradient.norm(dim=1, keepdim=True)
    muon = Muon([{"params": [weight], "weight_decay": 0.1}], lr=0.01, momentum=0.9, bf16=False)
    muon.found_inf = torch.zeros(())
    muon.step()
    assert (head_after([gradient]) - weight).norm() < 0.01 * (weight - 0.999).norm()


def test_the_head_skips_bad_steps_and_only_decays_without_a_gradient():
    first, second = torch.randn(2, 300, 16)
    assert torch.equal(head_after([None, first, None, second]), head_after([first, second]))
    assert torch.equal(head_after([0 * first]), torch.full_like(first, 0.999))


@pytest.mark.parametrize("change", ["optimizer.name=muon", "train.precision=fp16"])
def test_it_learns_and_resumes_bit_for_bit(bench, change):
    changes = (change, "train.loss_scale={window: 3}")
    whole = bench(*changes).train()
    assert whole.values("loss")[-1] < 0.8 * whole.values("loss")[0]
    assert bench(*changes).train(stop_at=8).train().result() == whole.result() != bench().train().result()


def test_muon_leaves_embeddings_and_norms_to_adamw(bench):
    moments = load_file(bench("optimizer.name=muon").train().newest() / "optimizer.safetensors")
    under_muon = {name.split(".")[-2] for name in moments if name.endswith("/momentum")}
    assert under_muon == {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    assert "model.embed_tokens.weight/exp_avg" in moments


def test_fp16_lowers_its_scale_until_gradients_fit_and_then_follows_fp32(bench):
    run = bench("train.precision=fp16", "train.loss_scale={initial: 1e9}", "train.steps=40").train()
    skipped = [record for record in run.records if "grad_norm" not in record]
    assert len(skipped) > loop.MAX_BAD_STEPS and run.values("loss_scale")[-1] == 1e9 / 2 ** len(skipped)
    calm, plain = bench("train.precision=fp16").train(), bench().train()
    assert calm.values("grad_norm") == pytest.approx(plain.values("grad_norm"), rel=0.02)


def test_fp16_still_fails_a_run_that_diverges(bench):
    with pytest.raises(loop.Diverged):
        bench("train.precision=fp16", "optimizer.lr=1e30", "train.steps=60").train()


def test_the_scale_waits_out_its_hysteresis_and_grows_after_a_calm_window():
    scale, seen = LossScaler(LossScaleConfig(8, 3, 2, 2), torch.device("cpu")), []
    for overflowed in (1, 1, 1, 1, 0, 0, 0, 1, 1):
        scale.update(torch.tensor(bool(overflowed)))
        seen.append(scale.factor.item())
    assert seen == [8, 4, 2, 2, 2, 2, 4, 4, 2]


def test_bf16_sums_its_passes_in_fp32(bench):
    run = bench("train.precision=bf16", "train.micro_batch_size=1").train()
    assert {each.dtype for each in load_file(run.newest() / "optimizer.safetensors").values()} == {
        torch.float32
    }
    assert run.values("loss") == pytest.approx(bench().train().values("loss"), rel=0.02)


def test_masked_end_tokens_leave_the_mean_over_the_others(bench):
    changes = ("data.sources.0.documents=blank_line", "train.batch_size=32", "train.micro_batch_size=5")
    run = bench(*changes, "train.mask_end_tokens=true", "checkpoint.at=[0]", "train.steps=1").train()
    rows = torch.from_numpy(run.cache.loader(run.pinned).batch(1))
    labels = rows.clone()
    labels[:, 1:][rows[:, :-1] == 256] = -100
    expected = AutoModelForCausalLM.from_pretrained(run.folder / "0")(rows, labels=labels).loss.item()
    assert (labels == -100).any() and run.values("loss") == pytest.approx([expected], rel=1e-6)


def test_the_data_seed_changes_the_order_and_not_the_weights(bench):
    def first_weights_and_batch(*changes):
        run = bench("train.steps=1", "checkpoint.at=[0]", *changes).train()
        return (run.folder / "0/model.safetensors").read_bytes(), run.cache.loader(run.pinned).batch(
            1
        ).tolist()

    plain, other_data = first_weights_and_batch(), first_weights_and_batch("data.seed=1")
    other_weights = first_weights_and_batch("train.seed=1", "data.seed=0")
    assert other_data[0] == plain[0] != other_weights[0] and other_data[1] != plain[1] == other_weights[1]


def test_the_test_share_is_apart_from_all_else_and_is_scored_once(bench, tmp_path):
    (tmp_path / "lines.txt").write_text("".join(f"<{n:05}>\n" for n in range(3000)))
    source = f"data.sources=[{{path: {tmp_path / 'lines.txt'}, documents: line}}]"
    run = bench(
        source, "data.validation=0.333", "data.test=0.333", "train.eval_every=5", "train.steps=70"
    ).train()
    loader = run.cache.loader(run.pinned)

    def lines(rows):
        ids = rows.ravel()
        return {line for line in bytes(ids[(ids > 0) & (ids < 256)].tolist()).split(b"<") if len(line) == 6}

    validation, test = (lines(each[0].sequences[:, 1:]) for each in (loader.validation(), loader.test()))
    training = set().union(*(lines(row) for step in range(1, 71) for row in loader.batch(step)))
    assert not (training & validation or training & test or validation & test) and len(training) > 500
    assert len(validation) == pytest.approx(1000, abs=5) and len(test) == pytest.approx(1000, abs=5)
    assert [record["step"] for record in run.records if "test_loss" in record] == [70]


def test_test_sources_are_scored_and_the_batch_limit_holds_over_all_sources(bench, tmp_path):
    others = [str(write_corpus(tmp_path / f"{seed}.txt", 50, seed)) for seed in (1, 2, 3)]
    run = bench(f"data.test={json.dumps(others)}", "data.validation=0.5", "train.eval_batches=2").train()
    loader = run.cache.loader(run.pinned)
    assert [len(each.sequences) for each in (*loader.validation(), *loader.test())] == [8, 3, 3, 2]
    last = run.records[-1]
    assert (
        last["test_bpb"] == pytest.approx(last["test_loss"] / math.log(2), rel=0.02)
        and "test_loss/2.txt" in last
    )


def test_listed_steps_and_each_best_validation_are_saved(bench):
    changes = ("checkpoint.at=[0, 1, 4, 999]", "train.eval_every=5", "train.steps=40")
    changes += ("schedule={kind: constant, warmup: 40}", "optimizer.lr=1", "checkpoint.every=1000")
    whole = bench(*changes).train()
    losses = {record["step"]: record["val_loss"] for record in whole.records if "val_loss" in record}
    records = [
        step for step, loss in losses.items() if loss == min(v for s, v in losses.items() if s <= step)
    ]
    # The run stops just before a worse loss, to remember its best. Where that is depends on the processor.
    stop = min(losses.keys() - records) - 2
    run = bench(*changes).train(stop_at=stop).train()
    assert run.best_step == min(losses, key=losses.get)
    assert run.saved == sorted({0, 1, 4, stop, 40, *records})


def test_a_limit_on_tokens_cuts_the_run_short_and_leaves_its_schedule(bench):
    cut, whole = bench("stop.tokens=1200").train(), bench().train()
    assert cut.finished and cut.saved == [10] and "val_loss" in cut.records[-1]
    assert cut.values("loss") == whole.values("loss")[:10]


def test_a_run_without_an_end_is_scored_and_saved_when_it_is_ended(bench):
    run = bench("train.steps=", "schedule.kind=constant", "train.log_every=10", "data.test=0.1")
    run.end_at = 23
    run.train()
    assert not run.finished and run.saved == [23] and run.values("step") == [1, 10, 20, 23]
    assert {"val_loss", "test_loss"} <= run.records[-1].keys() and "seconds_left" not in run.records[-1]


def test_the_profiler_traces_its_window_and_changes_nothing(bench):
    run = bench("logging.profile={start: 3, steps: 2}").train()
    events = json.loads(run.files["step-3.pt.trace.json"])["traceEvents"]
    assert sum(event.get("name") == "Optimizer.step#AdamW.step" for event in events) == 2
    assert np.array_equal(run.values("loss"), bench().train().values("loss"))


@pytest.mark.parametrize("saved_at", [7, 4])
def test_a_stop_that_finds_no_worker_ends_on_the_scores_and_weights_of_its_step(bench, saved_at):
    direct, later = bench("data.test=0.1"), bench("data.test=0.1").train(stop_at=saved_at)
    direct.end_at = later.end_at = 7
    assert direct.train().ending == later.train().ending == "stopped"
    scores = [
        {key: run.records[-1][key] for key in ("step", "val_loss", "test_loss")} for run in (direct, later)
    ]
    assert scores[0] == scores[1] and direct.result()[1] == later.result()[1]
    assert later.saved[-1] == later.best_step == 7 and 7 in later.samples


def test_an_optimizer_of_torch_takes_one_entry_and_resumes_bit_for_bit(bench, monkeypatch):
    entry = Algorithm("torch.optim:RMSprop", lambda settings, _: {"alpha": settings.betas[1]}, moments=1)
    monkeypatch.setitem(ALGORITHMS, "rmsprop", entry)
    whole, resumed, adamw = (bench("optimizer.name=adamw") for _ in range(3))
    whole.pinned.spec.optimizer.name = resumed.pinned.spec.optimizer.name = "rmsprop"
    assert whole.train().result() == resumed.train(stop_at=7).train().result() != adamw.train().result()
    assert whole.values("loss")[-1] < whole.values("loss")[0] - 1
    assert cost.checkpoint_bytes(whole.resolved) == 8 * cost.parameters(whole.resolved)


def test_each_group_takes_its_multiple_of_the_rate_and_all_take_one_decay():
    def moves(*changes):
        scales = "matrix_lr_scale: 2, embedding_lr_scale: 30, head_lr_scale: 0.5"
        fixed = f"optimizer={{name: adamw, eps: 1e-30, {scales}}}", "model.config.tie_word_embeddings=false"
        learner = build_learner(
            tiny_spec("x", overrides=[*fixed, *changes]), 256, torch.device("cpu"), ProcessGroup()
        )
        before = {name: weight.detach().clone() for name, weight in learner.optimizer.trained.items()}
        learner.step(1, np.arange(4 * 33).reshape(4, 33), 1e-3)
        return {
            name: (before[name], before[name] - weight.detach())
            for name, weight in learner.optimizer.trained.items()
        }

    plain, decayed = moves("optimizer.weight_decay=0"), moves("optimizer.weight_decay=100")
    for part, rate in {"embed_tokens": 0.03, "lm_head": 5e-4, "q_proj": 2e-3, "model.norm": 1e-3}.items():
        name = next(name for name in plain if part in name)
        (weight, move), share = plain[name], 0 if "norm" in part else 0.1
        assert float(move.abs().max()) == pytest.approx(rate, rel=1e-3)  # Adam's first step is its rate
        torch.testing.assert_close(decayed[name][1] - move, share * weight)


def test_the_tuned_recipe_starts_from_even_odds_learns_sooner_and_resumes_bit_for_bit(bench):
    tuned, classic = bench("recipe=tuned", "train.steps=60").train(), bench("train.steps=60").train()
    assert tuned.values("loss")[0] == pytest.approx(math.log(257))
    assert tuned.records[-1]["val_loss"] < classic.records[-1]["val_loss"] - 0.3
    assert bench("recipe=tuned", "train.steps=60").train(stop_at=7).train().result() == tuned.result()
    moments = load_file(tuned.newest() / "optimizer.safetensors")
    assert {name for name in moments if "lm_head" in name} == {
        "lm_head.weight/momentum",
        "lm_head.weight/row_square",
    }
    stored = sum(each.nbytes for each in moments.values()) + 4 * cost.parameters(tuned.resolved)
    assert cost.checkpoint_bytes(tuned.resolved) == pytest.approx(stored, rel=0.02)
    model = AutoModelForCausalLM.from_pretrained(tuned.newest())
    assert type(model).__name__ == "Qwen3ForCausalLM" and not model.config.tie_word_embeddings


def test_the_embeddings_offset_is_one_vector_for_all_tokens_and_changes_nothing_else():
    def first_weights(offset):
        spec = tiny_spec("x", overrides=["recipe=tuned", f"model.embedding_offset={offset}"])
        return build_learner(spec, 256, torch.device("cpu"), ProcessGroup()).model.state_dict()

    plain, shifted = first_weights(0), first_weights(3)
    offsets = shifted.pop(name := "model.embed_tokens.weight") - plain.pop(name)
    torch.testing.assert_close(offsets, 3 * offsets[0].sign().expand_as(offsets))
    torch.testing.assert_close(shifted, plain)
    assert offsets.min() < 0 < offsets.max()
