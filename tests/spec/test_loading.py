import json

import jsonschema
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.errors import SpecError
from raytrain.spec import Spec, load_spec, parse_spec
from raytrain.spec.yaml_text import read_yaml, write_yaml

MINIMAL = "data:\n  sources: [corpus.txt]\ntrain:\n  steps: 100\n"


@pytest.fixture
def load(tmp_path):
    def load(text, *overrides):
        (tmp_path / "spec.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_spec(tmp_path / "spec.yaml", overrides).spec

    return load


def test_two_keys_are_enough_and_paths_follow_the_file(load, tmp_path):
    spec = load(MINIMAL)
    assert (spec.name, spec.model.hidden, spec.schedule.warmup) == ("spec", 128, 33)
    assert spec.data.sources[0].path == str(tmp_path / "corpus.txt")


def test_a_file_as_windows_saves_it_is_the_same_spec(load):
    text = MINIMAL + "optimizer:\n  lr: 3e-4\n"
    saved = load(b"\xef\xbb\xbf" + text.replace("\n", " \r\n").encode())
    assert saved == load(text) and saved.optimizer.lr == 0.0003


@pytest.mark.parametrize("count", ["20M", "0.02B", "2e7", "20_000_000", "20000k"])
def test_counts_may_be_abbreviated_and_round_up_to_whole_steps(load, count):
    assert load(MINIMAL.replace("steps: 100", f"tokens: {count}")).train.steps == 4883


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            MINIMAL + "optimizer:\n  learning_rate: 1\n",
            ':6: unknown key "optimizer.learning_rate". Did you mean "optimizer.lr"',
        ),
        (MINIMAL + "  steps: 5\n", ":5: .*steps"),
        (MINIMAL + "  seq_len: long\n", ":5: train.seq_len: expected a whole number"),
        (MINIMAL + "  seq_len: true\n", ":5: train.seq_len"),
        (MINIMAL + "  tokens: 5\n", ":3: .*one budget"),
        (MINIMAL + "model:\n  hidden: 100\n  heads: 3\n", ":7: model.heads: 3 heads do not divide"),
        (MINIMAL + "optimizer: {lr: .nan}\n", ":5: optimizer.lr"),
        (MINIMAL + "\tseed: 1\n", ":5: .*tab"),
        (MINIMAL + "resources: {gpu: 2}\n", ":5: .*set resources.workers"),
        (MINIMAL + "name: !!python/object/apply:os.getcwd []\n", ":5: "),
        ("# nothing\n", ":1: the file is empty"),
        ("- a\n", ":1: expected keys and values"),
        ("train: {steps: 1}\n", "data.sources is required"),
        ("name: café".encode("latin-1"), ":1: not UTF-8"),
        ("#" * 300_000, "256 KiB at most"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(60)),
            r"spec\.yaml:\d+: ",
        ),
        ("a: " + "[" * 5000, r"spec\.yaml:1: "),
    ],
    ids=range(17),
)
def test_a_bad_spec_names_its_line_and_cause(load, text, message):
    with pytest.raises(SpecError, match=message):
        load(text)


def test_words_in_any_case_and_shares_in_percent_mean_the_same(load):
    typed = ("data.tokenizer=Bytes", "checkpoint.keep=ALL", "data.validation=5%", "model.preset=' Nano '")
    plain = ("data.tokenizer=bytes", "checkpoint.keep=all", "data.validation=0.05", "model.preset=nano")
    assert load(MINIMAL, *typed) == load(MINIMAL, *plain)


def test_a_key_that_looks_like_pydantics_own_is_unknown(load):
    with pytest.raises(SpecError, match='unknown key "<plain>"'):
        load(MINIMAL, "<plain>=1")


def test_a_no_break_space_is_named_with_its_line(load):
    with pytest.raises(SpecError, match=":2: a no-break space"):
        load("name: a\nmodel:\xa0\n  preset: nano\n")


def test_a_spec_saved_as_json_keeps_its_emoji(load):
    assert load(json.dumps(read_yaml(MINIMAL)[0] | {"name": "run 🙂"})).name == "run 🙂"


def test_overrides_reach_lists_and_replace_the_alternative(load):
    spec = load(MINIMAL, "train.tokens=8192", "data.sources.0.weight=2", "optimizer.lr=1e-4", "name=007")
    assert (spec.train.steps, spec.data.sources[0].weight, spec.optimizer.lr, spec.name) == (
        2,
        2,
        1e-4,
        "007",
    )


def test_a_bad_override_is_named_instead_of_a_line(load):
    with pytest.raises(SpecError, match=r'override "train\.step=5": unknown key .* "train\.steps"'):
        load(MINIMAL, "train.step=5")


def test_a_resolved_spec_resolves_to_itself_and_fits_the_schema(load):
    values = load(
        MINIMAL, "model.preset=mini", "data.stages=[{tokens: 1M, weights: {corpus.txt: 1}}]"
    ).to_json()
    assert parse_spec(read_yaml(write_yaml(values))[0]).to_json() == values
    jsonschema.validate(values, Spec.model_json_schema())
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(values | {"trian": {}}, Spec.model_json_schema())


_KEYS = [
    "name",
    "model",
    "model.hidden",
    "model.config",
    "model.config.head_dim",
    "data.sources",
    "data.tokenizer",
]
_KEYS += [
    "data.validation",
    "data.stages",
    "train.steps",
    "train.tokens",
    "optimizer.betas",
    "resources.gpu",
    "priority",
]
_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=8),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["path", "train", "step", "x"]), inner)
    ),
    max_leaves=4,
)


@pytest.mark.parametrize("key", _KEYS)
@given(value=_VALUES)
def test_any_value_gives_a_spec_or_an_error_with_a_place(key, value):
    try:
        spec = load_spec(read_yaml(MINIMAL)[0], [f"{key}={json.dumps(value)}"]).spec
    except SpecError as error:
        assert all(problem.place for problem in error.problems)
    else:
        assert parse_spec(spec.to_json()) == spec
