"""`model.patch`, and what any model of a spec's own can do afterwards, with no Ray."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from transformers.models.qwen3.modeling_qwen3 import Qwen3MLP

from raytrain.artifacts.code import zipped
from raytrain.errors import BadInput
from raytrain.spec.step_plans import plan_of
from raytrain.training.building import build_learner
from raytrain.training.fast.trials import TrialInput, TrialRunner
from raytrain.training.inference.sampling import sample
from raytrain.training.models.exported import exported_for_a_while, load_exported, try_the_cache
from raytrain.training.process_group import ProcessGroup
from tests.support.samples import chats, tiny_spec, write_records

CODE = """
import raytrain, torch, transformers
from torch import nn

class Relu2(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.up_proj, self.down_proj = nn.Linear(width, 96), nn.Linear(96, width, bias=False)
        self.noise = torch.rand(width)

    def forward(self, x):
        raytrain.log_metric("largest", x.max())
        return self.down_proj(self.up_proj(x * self.noise).relu().square())

class Shifted(nn.Module):
    def __init__(self, mlp):
        super().__init__()
        self.mlp = mlp

    def forward(self, x):
        return self.mlp(x) + nn.functional.pad(x, (0, 0, 1, -1))

class Capped(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, **more):
        return 5 * torch.tanh(self.model(ids, **more).logits / 5)

def nothing(model):
    return model

def relu2(model):
    for block in model.model.layers:
        block.mlp = Relu2(model.config.hidden_size)

def shift(model):
    model.model.layers[0].mlp = Shifted(model.model.layers[0].mlp)

def change(model, how):
    block = model.model.layers[0]
    exec(how)

def halve_every_mlp(model):
    kind = type(model.model.layers[0].mlp)
    forward = kind.forward
    kind.forward = lambda self, x: forward(self, x) / 2

def halve_this_mlp(model):
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output / 2)

capped = Capped
number = lambda model: 7

def mixtral(config):
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(
        vocab_size=config.vocab_size, hidden_size=32, num_hidden_layers=1, intermediate_size=16,
        num_attention_heads=2, num_key_value_heads=2, num_local_experts=4, output_router_logits=True))

def mamba(config):
    return transformers.MambaForCausalLM(transformers.MambaConfig(
        vocab_size=config.vocab_size, hidden_size=16, num_hidden_layers=1, state_size=4))

def stock(config):
    return transformers.AutoModelForCausalLM.from_config(config)

def hidden_penalty():
    def of_tokens(logits, targets, inputs, outputs, mask):
        assert outputs.logits.shape[:2] == inputs.input_ids.shape == mask.shape
        penalty = outputs.hidden_states[-1].square().mean(2)[mask]
        return nn.functional.cross_entropy(logits, targets, reduction="none") + penalty
    return of_tokens
"""
TUNED = "recipe=tuned"
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def _code(tmp_path, monkeypatch):
    (tmp_path / "ideas.py").write_text(CODE)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(Qwen3MLP, "forward", Qwen3MLP.forward)  # so that it is put back
    yield
    sys.modules.pop("ideas", None)


def patch(name):
    return f"model.patch=ideas.py:{name}"


def changed(how):
    return patch("change"), f"model.options={json.dumps({'how': how})}"


def export_of(run, folder):
    shutil.copytree(run.newest(), folder)
    (folder / "code.zip").write_bytes(zipped({"ideas.py": CODE.encode()}))
    for file in run.cache.tokenizers.files(run.pinned.plan.tokenizer):
        shutil.copy(file, folder)
    return folder


@pytest.fixture
def on_chats(tmp_path):
    return f"data.sources=[{write_records(tmp_path / 'chats.jsonl', chats(60))}]", "train.seq_len=192"


@pytest.mark.parametrize("recipe", ["tuned", "classic"])
def test_a_patch_that_changes_nothing_gives_the_unpatched_run(bench, recipe):
    plain = bench(f"recipe={recipe}").train()
    patched = bench(f"recipe={recipe}", patch("nothing")).train()
    assert patched.resolved.train.fused_loss is True
    assert patched.result() == plain.result()
    assert (
        AutoModelForCausalLM.from_pretrained(patched.newest()).config.model_type
        == plain.resolved.model.family
    )


def test_the_baseline_of_a_patch_with_options_needs_only_null():
    assert not tiny_spec("unread", overrides=[*changed("pass"), "model.patch=null"]).own_functions


def test_a_patched_run_resumes_exactly(bench):
    whole = bench(TUNED, patch("relu2")).train()
    assert bench(TUNED, patch("relu2")).train(stop_at=7).train().result() == whole.result()
    assert whole.resolved.train.fused_loss is True
    assert whole.records[-1]["largest"] > 0


def test_new_weights_get_the_recipes_rules_by_their_role():
    how = (
        "block.mlp = Relu2(32); block.own = nn.Linear(32, 32); nn.init.ones_(block.own.weight); "
        "model.table = nn.Embedding(500, 32); model.second_head = nn.Linear(32, 257)"
    )
    spec = tiny_spec("unread", overrides=[TUNED, *changed(how)])
    learner = build_learner(spec, 256, CPU, ProcessGroup())
    model = learner.model.inner
    block = model.model.layers[0]

    def rule_of(weight):
        for part in learner.optimizer.parts:
            for group in part.param_groups:
                if any(weight is each for each in group["params"]):
                    return type(part).__name__, group["lr_scale"]
        return None

    assert block.mlp.up_proj.weight.std().item() == pytest.approx(spec.model.init, rel=0.1)
    assert not block.mlp.up_proj.bias.any()
    assert not block.mlp.down_proj.weight.any()
    assert not model.second_head.weight.any()
    assert block.own.weight.eq(1).all()
    assert rule_of(block.mlp.up_proj.weight) == ("Muon", spec.optimizer.matrix_lr_scale)
    assert rule_of(model.table.weight) == ("AdamW", 16)
    assert rule_of(model.second_head.weight) == ("HeadMuon", spec.optimizer.head_lr_scale)
    assert rule_of(block.mlp.up_proj.bias) == ("AdamW", 1)


def test_an_embedding_that_a_patch_ties_to_the_head_does_not_get_the_embeddings_rate():
    spec = tiny_spec(
        "unread", overrides=[TUNED, *changed("model.lm_head.weight = model.model.embed_tokens.weight")]
    )
    assert (
        max(group["lr_scale"] for group in build_learner(spec, 256, CPU, ProcessGroup()).optimizer.groups)
        == 2
    )


@pytest.mark.parametrize(
    "overrides",
    [
        [patch("capped")],
        changed("model.lm_head.register_forward_hook(lambda module, inputs, output: output / 2)"),
        changed("model.lm_head = nn.Linear(32, 257)"),
    ],
)
def test_the_fused_loss_never_skips_what_a_patch_does_to_the_output(bench, overrides):
    run = bench(*overrides, "train.steps=3").train()
    assert run.reasons["fused_loss"] == "the patch changes the output layer, or what follows it"
    assert run.result() == bench(*overrides, "train.steps=3", "train.fused_loss=false").train().result()


def test_a_patch_of_a_class_holds_once(bench):
    of_the_object = bench(TUNED, patch("halve_this_mlp")).train()
    assert bench(TUNED, patch("halve_every_mlp")).train().result() == of_the_object.result()


@pytest.mark.parametrize(
    "overrides", [[patch("halve_every_mlp")], changed("block.mlp = nn.Sequential(block.mlp, nn.Dropout())")]
)
def test_a_patched_models_fast_path_is_proved(overrides):
    spec = tiny_spec("unread", overrides=[TUNED, *overrides])
    batch = torch.randint(256, (4, 33), generator=torch.Generator().manual_seed(0)).numpy()
    trial = TrialRunner(TrialInput(spec.to_json(), plan_of(spec), batch, 256)).run(("fused_loss",))
    assert trial.fault is None
    assert trial.gradient_error < 1e-5


def test_a_patch_of_a_class_does_not_reach_the_next_model_that_is_scored(bench, tmp_path):
    stock = Qwen3MLP.forward
    folder = export_of(bench(TUNED, patch("halve_every_mlp"), "train.steps=1").train(), tmp_path / "export")
    Qwen3MLP.forward = stock
    with exported_for_a_while(folder, with_its_code=True):
        assert Qwen3MLP.forward is not stock
    assert Qwen3MLP.forward is stock


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([patch("number")], r"ideas.py:\d+: .*ideas.py:number gave int, not a torch module"),
        ([patch("absent")], "has no function absent"),
        (
            changed("block.mlp.forward = lambda x, m=block.mlp: m.down_proj(m.up_proj(x))"),
            "unused: .*0.mlp.gate_proj.weight",
        ),
        (changed("model.requires_grad_(False)"), "no weight to train"),
        (changed("block.mlp.forward = lambda x: x.roll(-1, 1)"), "a later token"),
    ],
)
def test_a_faulty_patch_is_named_before_any_step(bench, overrides, message):
    run = bench(*overrides)
    with pytest.raises(BadInput, match=message):
        run.train()
    assert not run.records


def test_a_number_that_python_changes_in_each_pass_rules_compiling_out(bench):
    how = "block.t = 0; block.register_forward_pre_hook(lambda block, _: setattr(block, 't', block.t + 1))"
    run = bench(*changed(how), "train.compile=true", "train.steps=1").train()
    assert run.resolved.train.compile is False
    assert "model.layers.0.t is a Python number" in run.reasons["compile"]


@pytest.mark.parametrize(
    ("own", "is_unpacked"),
    [
        (patch("relu2"), False),
        (patch("shift"), True),
        ("model.factory=ideas.py:mixtral", True),
        ("model.factory=ideas.py:mamba", True),
    ],
)
def test_any_own_model_learns_chats_with_its_examples_apart(bench, on_chats, own, is_unpacked):
    run = bench(own, *on_chats, "train.steps=6", "train.batch_size=2", "train.sample_tokens=0").train()
    assert any("a row of its own" in line for line in run.lines) == is_unpacked
    assert run.records[-1]["val_loss"] < run.records[0]["loss"]
    assert ("aux_loss" in run.records[0]) == ("mixtral" in own)


def test_a_factory_keeps_the_recipes_optimizer_schedule_and_shape(bench):
    own = bench(TUNED, "model.factory=ideas.py:stock").train()
    plain = tiny_spec("unread", overrides=[TUNED])
    assert own.resolved.optimizer == plain.optimizer
    assert own.resolved.schedule == plain.schedule
    assert json.loads((own.newest() / "config.json").read_text())["model_type"] == "qwen3"
    assert own.records[-1]["val_loss"] < own.records[0]["loss"] - 1.5


@pytest.mark.parametrize("model", [[], [patch("relu2")], [patch("shift")]])
def test_a_loss_sees_the_inputs_and_the_outputs(bench, on_chats, model):
    first_step = *model, *on_chats, "train.steps=1", "train.sample_tokens=0"
    own = bench(*first_step, "loss.factory=ideas.py:hidden_penalty").train()
    # The last hidden states are normed, so the mean of their squares is 1.
    assert own.records[0]["loss"] == pytest.approx(
        bench(*first_step).train().records[0]["loss"] + 1, abs=0.01
    )


def test_lora_trains_a_patchs_new_weights_and_the_export_has_all(bench, tmp_path):
    base = export_of(bench().train(), tmp_path / "base")
    tuning = f"model={{from: {base}, lora: {{rank: 2}}, patch: 'ideas.py:relu2'}}", "data.tokenizer=null"
    run = bench(*tuning).train()
    assert bench(*tuning).train(stop_at=7).train().result() == run.result()
    name = "model.layers.0.mlp.up_proj.bias"
    first = bench(*tuning, "train.steps=1").train()
    assert not torch.equal(*(load_file(each.newest() / "model.safetensors")[name] for each in (run, first)))
    model = load_exported(export_of(run, tmp_path / "export"), with_its_code=True)
    (held_out,) = run.cache.loader(run.pinned).validation()
    rows = torch.from_numpy(held_out.sequences)
    logits = model(rows[:, :-1].clamp(min=0)).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())
    assert loss.item() == pytest.approx(run.records[-1]["val_loss"], abs=1e-4)


@pytest.mark.parametrize(("name", "has_a_cache"), [("relu2", True), ("shift", False), ("capped", False)])
def test_it_generates_with_a_cache_only_where_that_gives_the_same_logits(bench, tmp_path, name, has_a_cache):
    folder = export_of(bench(patch(name)).train(), tmp_path / "export")
    model = load_exported(folder, with_its_code=True)
    try_the_cache(model)
    assert model.decodes_with_a_cache == has_a_cache
    ids = list(b"The ")
    for _ in range(8):
        ids.append(int(model(torch.tensor([ids])).logits[0, -1, :256].argmax()))
    assert sample(folder, "The ", tokens=8, temperature=0, seed=0) == bytes(ids[4:]).decode()


WITHOUT_RAYTRAIN = """
import importlib.util, json, sys, torch
from transformers import AutoModelForCausalLM, AutoTokenizer
assert importlib.util.find_spec("raytrain") is None
answers = []
for folder in sys.argv[1:]:
    model = AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)
    tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=True, padding_side="left")
    prompts = tokenizer(["The miller", "A"], padding=True, return_tensors="pt")
    both = model.generate(**prompts, max_new_tokens=4, min_new_tokens=4)[1, -4:].tolist()
    alone = model.generate(torch.tensor([[65]]), max_new_tokens=4, min_new_tokens=4)[0, -4:].tolist()
    answers.append([model(prompts.input_ids[:1]).logits.tolist(), both, alone])
print(json.dumps(answers))
"""


def test_exports_give_the_same_logits_in_a_process_without_raytrain(bench, tmp_path):
    names = ("relu2", "capped")
    folders = [export_of(bench(TUNED, patch(name)).train(), tmp_path / name) for name in names]
    with pytest.raises(ValueError, match="trust_remote_code"):
        AutoModelForCausalLM.from_pretrained(folders[0], trust_remote_code=False)
    # Without `site`, Python does not follow the link to the project's folder.
    packages = tmp_path / "packages"
    packages.mkdir()
    for path in Path(torch.__file__).parent.parent.glob("*"):
        if not path.name.startswith("raytrain"):
            (packages / path.name).symlink_to(path)
    environment = os.environ | {"PYTHONPATH": str(packages), "HF_MODULES_CACHE": str(tmp_path / "modules")}
    command = [sys.executable, "-S", "-P", "-c", WITHOUT_RAYTRAIN, *folders]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    for folder, (logits, padded, alone) in zip(folders, json.loads(result.stdout), strict=True):
        wanted = load_exported(folder, with_its_code=True)(torch.tensor([list(b"The miller")])).logits
        torch.testing.assert_close(torch.tensor(logits), wanted)
        assert padded == alone
