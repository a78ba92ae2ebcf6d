import base64
import json
import textwrap

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from raytrain.errors import BadInput
from raytrain.importers.reading import MAX_FILE_BYTES
from raytrain.spec import parse_spec
from raytrain.spec.yaml_text import read_yaml
from tests.support.service import Service

SMALL = {"num_layers": 2, "hidden_size": 64, "num_attention_heads": 4, "train_iters": 100, "min_lr": 3e-5}
JSON = json.dumps(SMALL | {"no_weight_tying": True}, indent=2)
BASE64 = base64.urlsafe_b64encode(JSON.encode()).decode()
WRAPPED = textwrap.wrap(BASE64, 30)


@pytest.mark.parametrize(
    "text",
    [
        JSON.replace("_", "-"),
        "# python train.py --megatron_config x\n" + JSON.replace("true", "True, # yes\n 'seed': None,"),
        "\ufeff" + JSON.replace("\n", "\r\n"),
        JSON.replace("  ", "\t").replace(": ", ":\t"),
        json.dumps(json.loads(JSON), separators=(",", ":")),
        yaml.safe_dump(json.loads(JSON)).replace("\n", "\t\n"),
        f"<<: {json.dumps(json.loads(JSON) | {'num_layers': 9})}\nnum_layers: 2",
        f"train.py --local_rank=0 --megatron_config {BASE64}",
        f"python train.py --megatron_config='{BASE64}' > log.txt 2>&1\n",
        "train.py \\\r\n  --megatron_config \\\r\n  " + "\\\r\n".join(WRAPPED) + " \\\r\n --rank 0",
        "train.py --megatron_config\n" + "\n".join(WRAPPED),
        json.dumps(["--megatron_config", BASE64.rstrip("="), "--rank", "0"]),
        f"train.py --megatron_config '{JSON}'",
    ],
)
def test_each_spelling_gives_the_same_spec(imported, text):
    assert imported(text).text == imported(JSON).text


def test_both_configs_of_a_command_line_are_read(imported, lost):
    deepspeed = base64.b64encode(b'{"train_batch_size": 12, "odd": 1, "min_lr": 0.00003}').decode()
    result = imported(f"train.py --deepspeed_config {deepspeed} --megatron_config {BASE64} --odder")
    assert (result.spec.train.batch_size, list(lost(result))) == (12, ["odd", "odder"])
    assert "repeated" not in result.report


def test_a_later_file_wins_key_by_key_and_a_repeated_section_wins_whole(imported):
    first, second = "optimizer: {params: {lr: 0.5, eps: 0.25}}", "optimizer: {params: {lr: 0.125}}"
    merged, repeated = imported(JSON, first, second), imported(JSON, f"{first}\n{second}")
    assert (merged.spec.optimizer.lr, merged.spec.optimizer.eps) == (0.125, 0.25)
    assert (repeated.spec.optimizer.lr, repeated.spec.optimizer.eps) == (0.125, 1e-8)
    groups = [(each.key, each.group) for each in repeated.verdicts if "optimizer" in each.key]
    assert groups == [("optimizer.params.lr", "carried"), ("optimizer.params.eps", "irrelevant")]
    assert "optimizer.params.lr is repeated: 0.125" in repeated.warnings[0]


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(9))
FAULTS = {
    "expected the keys and values": ["", "- 1", "just words"],
    "1.yml:2: not valid YAML": ["a: 1\n\tb: 2", "a: 1\nb: *nowhere"],
    "not UTF-8": ["seed: 1".encode("utf-16")],
    "256 KiB at most": ["#" * (MAX_FILE_BYTES + 1)],
    "too large once its aliases": [BOMB],
    "nested deeper": ["a: &a [*a]", "a: " + "[" * 30 + "]" * 30],
    "plain text": ["[a]: 1"],
    "Was the whole command copied": [f"--megatron_config {BASE64[:50]}", "--megatron_config"],
    "1.yml:1: num_layers: expected a whole number": [
        f"num_layers: {value}" for value in ("many", "[2]", "true", "-1", "2.5", ".nan", "9" * 5000)
    ],
    "optimizer: expected keys and values": ["optimizer: Adam", "optimizer: [1]"],
    "would be invalid: .*do not divide": ["num_attention_heads: 5"],
    "both GPT-NeoX and nanotron": ["tokens: {train_steps: 5}"],
}


@pytest.mark.parametrize(
    ("message", "text"),
    [pytest.param(message, text, id=message) for message, texts in FAULTS.items() for text in texts],
)
def test_bad_input_is_refused_with_its_cause(imported, message, text):
    with pytest.raises(BadInput, match=message):
        imported(JSON, text)


def test_text_from_the_input_stays_text(imported):
    text = 'x"\\\npriority: high\r\x1b[2J\x85\u2028 #: \u202e'
    result = imported(JSON, json.dumps({text: text, "data_path": text, "tensorboard_dir": text}))
    assert yaml.safe_load(result.text) == result.values
    assert (result.spec.priority, result.spec.data.sources[0].path) == ("normal", text)
    assert (result.text + result.report).replace("\n", "").isprintable()


KEYS = """
    seq_length warmup min_lr split data_path vocab_file train_data_paths train_data_weights fp16 precision
    attention_config checkpoint_factor optimizer.params.betas lr_decay_iters init_method_std wandb_run_name
    model model.model_config.rope_theta data_stages data.dataset.data_prefix data.dataset.dataset_folder
    data.dataset.hf_dataset_or_datasets data.dataset.splits_string general.run tokens.limit_val_batches
    optimizer.learning_rate_scheduler.lr_decay_steps optimizer.learning_rate_scheduler.min_decay_lr""".split()  # noqa: SIM905
SCALARS = st.one_of(st.none(), st.booleans(), st.integers(-1, 99), st.floats(), st.text(max_size=6))
VALUES = SCALARS | st.lists(SCALARS, max_size=3) | st.dictionaries(st.text(max_size=3), SCALARS, max_size=2)


@given(key=st.sampled_from(KEYS), value=VALUES)
def test_any_value_gives_a_refusal_or_a_spec_that_both_yaml_versions_read_alike(neox, nanotron, key, value):
    for read in (neox, nanotron):
        try:
            result = read({key: value})
        except BadInput as error:
            assert str(error).replace("\n", "").isprintable()
        else:
            assert parse_spec(yaml.safe_load(result.text)) == result.spec
            assert parse_spec(read_yaml(result.text)[0]) == result.spec


MARKS = [
    *"\n\t\0:,-?[]{}\"'#|>%\\",
    "&a ",
    "*a",
    "<<: ",
    "!!int ",
    "!!float ",
    "---\n",
    "\\ud800",
    "=",
    "1e999",
]


@given(
    text=st.sampled_from([JSON, yaml.safe_dump(SMALL), f"train.py --megatron_config {BASE64} --rank 0"]),
    changes=st.lists(
        st.tuples(st.integers(0, 160), st.sampled_from(MARKS) | st.text(max_size=2)), max_size=4
    ),
)
def test_any_damage_to_the_text_gives_a_spec_or_a_refusal(imported, text, changes):
    for place, mark in changes:
        text = text[:place] + mark + text[place:]
    try:
        result = imported(text)
    except BadInput as error:
        assert str(error).replace("\n", "").isprintable()
    else:
        assert parse_spec(read_yaml(result.text)[0]) == result.spec


def test_the_command_prints_a_spec_that_plans_and_reports_beside_it(tmp_path):
    user = Service(tmp_path)
    (user.folder / "in.yml").write_text(json.dumps(SMALL | {"batch_size": 4, "odd": 1}))
    done = user.cli("import", "in.yml", "--workers", "2")
    assert "min_lr: 0.00003\n" in done.stdout
    assert "not supported:\n  odd: 1 (unknown key" in done.stderr
    (user.folder / "out.yaml").write_text(done.stdout)
    assert user.json("plan", "out.yaml", "model.vocab=300")["spec"]["train"]["batch_size"] == 8
    assert [each["key"] for each in user.json("import", "in.yml")["unsupported"]] == ["odd"]
    assert "absent.yml: cannot read" in user.cli("import", "absent.yml", code=2).stderr
