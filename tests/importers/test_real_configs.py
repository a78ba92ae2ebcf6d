import base64
import json
from pathlib import Path

import pytest
import yaml

from raytrain.errors import BadInput
from raytrain.importers import import_configs
from raytrain.spec import cost, load_spec

SHARED = Path(__file__).parents[3] / "shared/data"
pytestmark = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/data")
EXPECTED = json.loads((SHARED / "expected.json").read_text()) if SHARED.is_dir() else {}
REFUSED = {
    "neox/llama-7B.yml": "step count",
    "neox/llama-train_config.yml": "shape",
    "neox/local_setup.yml": "shape .* and the step count",
    "neox/mamba-130M.yml": "Mamba",
    "neox/neox-125M-dmoe.yml": "mixture of experts",
    "nanotron/brrr_2023_hf_model_name.yaml": "shape",
    "nanotron/qwen_moe.yaml": "mixture of experts",
}
IMPORTED = [name for name in EXPECTED if name.startswith(("neox/", "nanotron/")) and name not in REFUSED]


def read(*names, workers=1):
    return import_configs([SHARED / name for name in names], workers)


def leaves(value, prefix=""):
    if isinstance(value, list) and value and isinstance(value[0], dict):
        value = dict(enumerate(value))
    if not (isinstance(value, dict) and value):
        return {prefix[:-1]}
    return {key for name, inner in value.items() for key in leaves(inner, f"{prefix}{name}.")}


@pytest.mark.parametrize(("name", "reason"), REFUSED.items())
def test_what_cannot_be_imported_says_why(name, reason):
    with pytest.raises(BadInput, match=reason):
        read(name)


@pytest.mark.parametrize("name", IMPORTED)
def test_a_config_gives_the_expected_values_and_accounts_for_each_key(name):
    result, expected = read(name), EXPECTED[name]
    vocab = ["model.vocab=50304"] if name.startswith("neox") else []
    spec = load_spec(yaml.safe_load(result.text), vocab).spec
    model, train, schedule = spec.model, spec.train, spec.schedule
    decay_start, decay_steps = schedule.decay_window(train.steps)
    found = {key: getattr(model, key) for key in ("layers", "hidden", "heads", "kv_heads", "vocab")} | {
        "seq_len": train.seq_len,
        "lr": spec.optimizer.lr,
        "min_lr": schedule.min_lr,
        "warmup_steps": schedule.warmup,
        "steps": train.steps,
        "micro_batch": train.micro_batch_size,
        "decay_style": schedule.decay or schedule.kind,
        "decay_start": decay_start,
        "decay_steps": decay_steps,
        "published_params": cost.parameters(spec),
        "published_non_embedding": cost.non_embedding_parameters(spec),
    }
    stated = [key for key in found if expected.get(key) is not None]
    assert {key: found[key] for key in stated} == {key: expected[key] for key in stated}
    assert train.batch_size == expected["micro_batch"] * (expected["grad_accum"] or 1) * expected.get("dp", 1)

    text = (SHARED / name).read_text()
    if name.endswith(".txt"):
        documents = [json.loads(base64.urlsafe_b64decode(word)) for word in text.split() if len(word) > 100]
    else:
        documents = [yaml.safe_load(text)]
    assert sorted(each.key for each in result.verdicts) == sorted(set().union(*map(leaves, documents)))
    assert [each.key for each in result.verdicts if "unknown" in each.note] == []


def test_the_files_of_a_run_give_what_its_command_line_gives(lost):
    files = read("neox/pause-run-1B-pause.yml", "neox/pause-run-local_setup.yml", workers=8)
    command = read("neox/pause-run-command.txt", workers=8)
    del command.values["logging"]["wandb"]["group"]  # the launcher makes it up
    assert files.values == command.values
    assert set(lost(files)) == set(lost(command)) == {"fp16.type", "dataset_type", "dataset_cfg.pause_id"}


def test_llama_7b_has_its_published_size():
    values = read("neox/llama-7B.yml", "neox/llama-train_config.yml").values
    spec = load_spec(values, ["model.vocab=32000"]).spec
    assert (spec.model.ffn, cost.parameters(spec)) == (11008, 6_738_415_616)


def test_the_brrr_recipe_keeps_its_blend_and_its_split():
    result = read("nanotron/brrr_1b_starcoder.yaml")
    data = result.spec.data
    assert (len(data.sources), round(data.held_out_share, 2)) == (92, 0.67)
    assert "looks cumulative" in result.report
