"""The spec's own factories, with no Ray."""

import sys

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.models.llama.modeling_llama import LlamaMLP

import raytrain
from raytrain.errors import BadInput

CODE = """
import raytrain, torch, transformers
from torch import nn

class Normed(nn.Module):
    def __init__(self, vocab):
        super().__init__()
        self.table, self.out = nn.Embedding(vocab, 16), nn.Linear(16, vocab)
        self.register_buffer("mean", torch.zeros(16))

    def forward(self, ids):
        hidden = self.table(ids) - self.mean
        if self.training:
            self.mean += 0.1 * hidden.detach().mean((0, 1))
        return self.out(hidden)

class Counting(torch.optim.Optimizer):
    def step(self):
        for group in self.param_groups:
            group["boost"] = group.get("boost", 1.0) * 1.1
            for weight in group["params"]:
                count = self.state[weight]["count"] = self.state[weight].get("count", 0) + 1
                weight.data -= group["lr"] * group["boost"] / count * weight.grad.sign()

class Routed(Normed):
    def forward(self, ids):
        raytrain.log_metric("longest", ids.max())
        return {"logits": super().forward(ids), "aux_loss": self.out.bias.sum() + 7, "load": 0.5}

def changed(config, how):
    model = transformers.LlamaForCausalLM(config)
    layer = model.model.layers[0]
    exec(how)
    return model

routed = lambda config: Routed(config.vocab_size)
normed = lambda config: Normed(config.vocab_size)
narrow = lambda config: Normed(300)
stock = lambda config: transformers.MistralForCausalLM(
    transformers.MistralConfig(vocab_size=config.vocab_size, hidden_size=32, num_hidden_layers=1,
                               intermediate_size=8, num_attention_heads=2, num_key_value_heads=2))
counting = lambda model: Counting(model.parameters(), {})
doubled = lambda: lambda logits, targets: 2 * nn.functional.cross_entropy(logits, targets, reduction="none")
mean = lambda: nn.functional.cross_entropy
"""


@pytest.fixture(autouse=True)
def _code(tmp_path, monkeypatch):
    (tmp_path / "theirs.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    yield
    sys.modules.pop("theirs", None)


def test_buffers_and_an_optimizers_plain_values_are_resumed(bench):
    changes = ("model.factory=theirs.py:normed", "optimizer.factory=theirs.py:counting")
    assert bench(*changes).train(stop_at=7).train().result() == bench(*changes).train().result()


def test_a_transformers_model_exports_as_itself_and_another_as_no_stock_model(bench):
    assert (
        AutoModelForCausalLM.from_pretrained(
            bench("model.factory=theirs.py:stock").train().newest()
        ).config.model_type
        == "mistral"
    )
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(
            bench("model.factory=theirs.py:normed").train().newest(), trust_remote_code=False
        )


@pytest.mark.parametrize(
    "how",
    [
        "layer.mlp = nn.Sequential(layer.mlp, nn.Tanh())",
        "layer.mlp.act_fn = nn.ReLU()",
        "layer.self_attn.scaling = 1.0",
        "layer.mlp.forward = torch.tanh",
        "layer.mlp.register_forward_hook(lambda module, inputs, output: 2 * output)",
        "model.model.rotary_emb.inv_freq *= 2",
        "transformers.models.llama.modeling_llama.LlamaMLP.forward = lambda self, x: x",
        "model.extra = nn.Parameter(torch.ones(1))",
        "model.__class__ = type('Mine', (type(model),), {})",
    ],
)
def test_a_changed_architecture_never_exports_as_the_stock_one(bench, how, monkeypatch):
    monkeypatch.setattr(LlamaMLP, "forward", LlamaMLP.forward)  # so that it is put back
    changes = "model.factory=theirs.py:changed", "train.steps=1"
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(
            bench(*changes, f'model.options={{how: "{how}"}}').train().newest(), trust_remote_code=False
        )


def test_an_aux_loss_is_trained_on_and_its_own_metrics_are_recorded(bench):
    routed, plain = (bench(f"model.factory=theirs.py:{name}").train() for name in ("routed", "normed"))
    first = routed.records[0]
    assert first["loss"] == pytest.approx(plain.records[0]["loss"] + first["aux_loss"])
    assert routed.records[-1]["aux_loss"] < first["aux_loss"] - 5 and routed.records[-1]["val_loss"] < 6
    assert (
        first["load"] == 0.5 and first["longest"] == routed.cache.loader(routed.pinned).batch(1)[:, :-1].max()
    )
    with pytest.raises(BadInput, match='records "loss" itself'):
        raytrain.log_metric("loss", 1)


def test_an_own_loss_is_trained_on_and_validation_stays_the_cross_entropy(bench):
    own, plain = (bench("optimizer.lr=0", *more).train() for more in (["loss.factory=theirs.py:doubled"], []))
    assert torch.allclose(torch.tensor(own.values("loss")), 2 * torch.tensor(plain.values("loss")))
    assert own.records[-1]["val_loss"] == pytest.approx(plain.records[-1]["val_loss"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.factory=theirs.py:absent", "has no function absent"),
        ("model.factory=theirs.py:narrow", r"gave \(4, 32, 300\), not logits of \(4, 32, 257\)"),
        ("loss.factory=theirs.py:mean", "one value for each token"),
        ("model.factory=theirs", "expected FILE.py:FUNCTION"),
    ],
)
def test_a_factory_that_gives_the_wrong_thing_is_named(bench, change, message):
    with pytest.raises(BadInput, match=message):
        bench(change).train()
