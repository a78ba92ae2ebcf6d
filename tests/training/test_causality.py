"""A spec's own model is refused if it sees what it must not, and an honest one is left as it is."""

import random
import sys
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from raytrain.errors import BadInput
from raytrain.spec.sections.factories import ModelStep
from raytrain.training import preparing
from raytrain.training.inspection import Inspection
from raytrain.training.models.custom_code import CustomModel, build_by_steps
from raytrain.training.objectives.causality import find_leak
from raytrain.training.objectives.next_token import inputs_of
from raytrain.types.token_flags import STARTS_EXAMPLE

CODE = """
import random, numpy, raytrain, torch, transformers
from torch import nn
from torch.nn import functional as F

class Net(nn.Module):
    def __init__(self, config, mix):
        super().__init__()
        self.mix = mix
        self.calls = 0
        self.table = nn.Embedding(config.vocab_size, 16)
        self.norm = nn.BatchNorm1d(16)
        self.router = nn.Linear(16, 4)
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(16, 16), nn.Dropout(0.3)) for _ in range(4))
        self.gate = nn.Parameter(torch.zeros(()))
        self.head = nn.Linear(16, config.vocab_size)
        nn.init.zeros_(self.head.weight)

    def forward(self, ids, mask=None):
        self.calls += 1
        raytrain.log_metric("calls", self.calls)
        x = self.table(ids)
        return self.head(x + self.gate * eval(self.mix))

    def routed(self, x, dtype=None):
        result = torch.zeros_like(x)
        with torch.autocast("cpu", dtype, enabled=bool(dtype)):
            choice = self.router(x).argmax(-1)
            for number, expert in enumerate(self.experts):
                result[choice == number] = expert(x[choice == number]).float()
        return result

class Masked(Net):
    def forward(self, ids, position_ids, attention_mask):
        return super().forward(ids, attention_mask[:, 0])

def attend(x, mask=None, **options):
    return F.scaled_dot_product_attention(x / 4, x / 4, x, mask, **options)

def ahead(x, where):
    columns = torch.arange(x.shape[1])
    return x.roll(-1, 1) * (where(columns) & (columns < x.shape[1] - 1))[:, None]

def fft_sum(x):
    size = 2 * x.shape[1]
    kernel = torch.fft.rfft(0.9 ** torch.arange(x.shape[1]), size)[:, None]
    return torch.fft.irfft(torch.fft.rfft(x, size, 1) * kernel, size, 1)[:, : x.shape[1]]

def mixtral(config, mix):
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(
        vocab_size=config.vocab_size, hidden_size=32, num_hidden_layers=2, intermediate_size=32,
        num_attention_heads=2, num_key_value_heads=2, router_jitter_noise=0.1, attention_dropout=0.1))
"""
CAUSAL = "attend(x, is_causal=True)"


@pytest.fixture(autouse=True)
def _code(tmp_path, monkeypatch):
    (tmp_path / "nets.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("nets", None)


def model_of(mix, factory="Net"):
    config = {"vocab_size": 50}
    steps = [ModelStep(function=f"nets.py:{factory}", options={"mix": mix}, seed=0, is_factory=True)]
    return CustomModel("llama", config, steps, build_by_steps("llama", config, steps))


def rows_of(length, starts=()):
    rows = torch.randint(50, (3, length + 1), generator=torch.Generator().manual_seed(0))
    rows[:, list(starts)] |= STARTS_EXAMPLE
    return rows


def leak_of(mix, factory="Net", length=24, starts=()):
    rows = rows_of(length, starts)
    return find_leak(model_of(mix, factory), rows, bool(starts), nullcontext, lambda: None)


@pytest.mark.parametrize(
    ("mix", "length", "cause"),
    [
        ("attend(x)", 24, "training mode, the logits at position 0 change with a later token"),
        ("self.table(ids.roll(-1, 1))", 24, "a later token"),
        ("F.dropout(x.mean(1, keepdim=True), 0.5)", 24, "a later token"),
        ("attend(x, is_causal=self.training)", 24, "in evaluation mode"),
        ("attend(x.bfloat16())", 24, "a later token"),
        ("attend(x, is_causal=x.shape[1] < 200)", 200, "a later token"),
        ("ahead(x, lambda column: column == 10)", 24, "position 10 change with a later token"),
        ("ahead(x, lambda column: column % 128 == 127)", 200, "position 127 change with a later token"),
        ("self.norm(x.mT).mT", 24, "another row"),
        ("x.cumsum(0)", 24, "another row"),
    ],
)
def test_a_leak_is_found_behind_a_gate_and_a_head_that_start_at_zero(mix, length, cause):
    assert cause in leak_of(mix, length=length)


@pytest.mark.parametrize(
    "mix",
    [
        "attend(x, is_causal=True, dropout_p=0.5)",
        "x * random.random() * numpy.random.rand() + torch.randn_like(x)",
        "x * random.SystemRandom().random()",
        "x * min(1, self.calls / 10)",
        f"self.routed({CAUSAL})",
        f"self.routed(self.routed({CAUSAL}, torch.bfloat16), torch.bfloat16)",
        "fft_sum(x)",
    ],
)
def test_an_honest_model_passes(mix):
    assert leak_of(mix) is None


def test_a_stock_mixture_of_experts_passes_with_packed_examples():
    assert leak_of("", "mixtral", starts=[0, 7]) is None


@pytest.mark.parametrize("starts", [[0], [0, 5, 17]])
def test_a_model_that_takes_the_mask_must_use_it(starts):
    assert leak_of("attend(x, mask)", "Masked", starts=starts) is None
    assert "another example" in leak_of(CAUSAL, "Masked", starts=starts)


def test_a_model_that_takes_only_ids_gets_each_example_alone():
    assert leak_of(CAUSAL, starts=[0, 5, 17]) is None
    model = model_of(CAUSAL)
    for weight in model.parameters():
        torch.nn.init.normal_(weight)
    inputs = inputs_of(rows_of(24, starts=[0, 1, 6, 13]), packed=True)
    alone = [model(example).logits for example in inputs["input_ids"].split([1, 5, 7, 11], dim=1)]
    torch.testing.assert_close(model(**inputs).logits, torch.cat(alone, dim=1), atol=1e-4, rtol=1e-4)


def test_a_run_with_a_leak_takes_no_step(bench):
    run = bench("model.factory=nets.py:Net", "model.options={mix: attend(x)}")
    with pytest.raises(BadInput, match=r"sees tokens that it must not.*a later token"):
        run.train()
    assert not run.records
    assert not run.saved


def test_the_check_changes_nothing_of_the_run(bench, monkeypatch):
    def result():
        random.seed(0)
        np.random.seed(0)
        mix = "self.routed(x) * random.random() * numpy.random.rand()"
        return bench("model.factory=nets.py:Net", f"model.options={{mix: '{mix}'}}", "train.steps=4").train()

    checked = result().result()
    monkeypatch.setattr(preparing, "inspect_own_model", lambda *arguments: Inspection())
    assert result().result() == checked
