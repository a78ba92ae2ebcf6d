"""What each recipe derives, and sizes and budgets that are left to raytrain."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.errors import SpecError
from raytrain.experiments.trunks import Trunk, plan_trunks
from raytrain.spec import cost, load_spec, parse_spec
from raytrain.spec.families import FAMILIES


def spec_with(*changes, recipe="tuned"):
    return load_spec({"recipe": recipe, "data": {"sources": ["x"]}, "train": {"tokens": "1M"}}, changes).spec


def value(spec, key):
    section, _, name = key.partition(".")
    return spec.to_json()[section].get(name)


CLASSIC_KEYS = (
    "model.family model.heads model.ffn model.init train.batch_size train.steps "
    "optimizer.name optimizer.lr schedule.kind schedule.warmup schedule.min_lr"
)


@pytest.mark.parametrize(
    ("model", "values"),
    [
        ("{}", ("llama", 4, 384, 0.05, 16, 245, "muon", 1e-2, "cosine", 81, 1e-3)),
        ("{layers: 2, hidden: 64}", ("llama", 4, 192, 0.05, 16, 245, "adamw", 5e-3, "cosine", 81, 5e-4)),
        ("{preset: small}", ("llama", 12, 2048, 0.02, 128, 8, "adamw", 6e-4, "cosine", 2, 6e-5)),
    ],
)
def test_without_a_recipe_the_defaults_are_the_first_releases(model, values):
    spec = spec_with(f"model={model}", recipe=None)
    assert tuple(value(spec, key) for key in CLASSIC_KEYS.split()) == values
    assert not any(
        key.endswith(("_scale", "_init", "_head", "_offset"))
        for part in ("model", "optimizer")
        for key in spec.to_json()[part]
    )


@pytest.mark.parametrize(
    ("key", "text", "given"),
    [
        ("model.family", "gpt2", "gpt2"),
        ("model.init", "0.02", 0.02),
        ("model.head_init", "0.1", 0.1),
        ("model.embedding_offset", "0", 0),
        ("model.output_init", "scaled", "scaled"),
        ("train.batch_size", "5", 5),
        ("train.eval_every", "7", 7),
        ("optimizer.name", "adamw", "adamw"),
        ("optimizer.embedding_lr_scale", "3", 3),
        ("optimizer.muon_head", "false", False),
        ("optimizer.betas", "[0.1, 0.2]", [0.1, 0.2]),
        ("schedule.kind", "constant", "constant"),
        ("schedule.decay", "1-sqrt", "1-sqrt"),
        ("schedule.warmup", "90%", None),
        ("schedule.decay_steps", "10", 10),
    ],
)
def test_a_key_that_is_given_wins_and_the_result_resolves_to_itself(key, text, given):
    spec = spec_with(f"{key}={text}")
    assert value(spec, key) == (round(0.9 * spec.train.steps) if given is None else given)
    assert parse_spec(spec.to_json()).to_json() == spec.to_json()
    start, length = spec.schedule.decay_window(spec.train.steps)
    assert start >= spec.schedule.warmup and start + length == spec.train.steps


def test_a_tied_head_is_left_as_one_table():
    spec = spec_with("model.config.tie_word_embeddings=true")
    assert spec.model.head_init is spec.model.embedding_init is spec.optimizer.head_lr_scale is None
    assert not spec.optimizer.muon_head


@pytest.mark.parametrize("change", ["model.from=org/model", "optimizer.factory=a.py:b"])
def test_it_is_only_for_new_weights_that_it_knows(change):
    assert spec_with(change).to_json() == spec_with(change, recipe="classic").to_json() | {"recipe": "tuned"}


def test_near_budgets_share_their_steps_before_the_decay():
    specs = [spec_with(f"train.tokens={tokens}") for tokens in ("3M", "6M", "100M")]
    assert plan_trunks(specs) == [
        Trunk(1, specs[0].schedule.decay_window(specs[0].train.steps)[0]),
        None,
        None,
    ]


def test_steps_do_not_move_the_batch():
    batches = {
        spec_with(change).train.batch_size
        for change in ("train.steps=10", "train.steps=1M", "train.tokens=auto")
    }
    assert len(batches) == 1


@pytest.mark.parametrize("recipe", ["classic", "tuned"])
def test_an_automatic_budget_counts_the_blocks_and_the_head(recipe):
    spec = spec_with("train.tokens=auto", recipe=recipe)
    assert (
        0
        <= spec.total_tokens - 20 * (cost.non_embedding_parameters(spec) + 4096 * 128)
        < spec.tokens_per_step
    )


@given(
    st.floats(6, 9.3),
    st.sampled_from(["classic", "tuned"]),
    st.sampled_from([None, *FAMILIES]),
    st.booleans(),
)
def test_a_size_gives_a_shape_near_it(digits, recipe, family, in_bytes):
    changes = [f"model.parameters={(wanted := int(10**digits))}", f"model.family={family or 'null'}"]
    spec = spec_with(*changes, *["data.tokenizer=bytes"] * in_bytes, recipe=recipe)
    assert (
        cost.parameters(spec) == pytest.approx(wanted, rel=0.2)
        and "parameters" not in spec.to_json()["model"]
    )


def test_a_size_takes_the_place_of_a_preset():
    assert spec_with("model.preset=small", "model.parameters=5M").model.hidden < 384


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ("model.parameters=5M model.hidden=64", "model.parameters: it decides the shape, which model.hidden"),
        ("model.parameters=1k", "model.parameters: the nearest shape has"),
        ("model.parameters=5M data.tokenizer=org/name", "it needs model.vocab"),
        ("model.from=org/name train.tokens=auto", "train.tokens: auto is for a new model"),
        ("recipe=classic model.head_init=0", "model.head_init: the head is the embedding"),
        ("recipe=classic optimizer.head_lr_scale=2", "takes embedding_lr_scale"),
        ("recipe=classic optimizer.muon_head=true", "muon_head: the head is the embedding"),
        ("optimizer.name=adamw optimizer.muon_head=true", "name: it must be muon while optimizer.muon_head"),
        ("optimizer.matrix_lr_scale=0", "a multiple from"),
        ("optimizer.factory=a.py:b optimizer.head_lr_scale=2", "own factory"),
        ("recipe=best", 'expected classic or tuned, not "best"'),
    ],
)
def test_what_cannot_be_honoured_is_refused(changes, problem):
    with pytest.raises(SpecError, match=problem):
        spec_with(*changes.split())


@pytest.mark.parametrize(
    ("model", "heads"),
    [
        *(
            (f"hidden: {width}", n)
            for width, n in {16: 1, 48: 1, 64: 2, 96: 3, 100: 2, 128: 4, 512: 8}.items()
        ),
        ("hidden: 64, kv_heads: 4", 4),
        ("hidden: 64, heads: 8", 8),
    ],
)
def test_a_narrow_model_has_fewer_heads(model, heads):
    assert spec_with(f"model={{{model}}}").model.heads == heads


@pytest.mark.parametrize("workers", ["4", "auto", "2..64"])
def test_the_number_of_workers_changes_no_setting(workers):
    alone = spec_with().to_json()
    shared = spec_with(f"resources.workers={workers}").to_json()
    assert str(shared.pop("resources")["workers"]) == workers
    assert shared == {key: value for key, value in alone.items() if key != "resources"}


@pytest.mark.parametrize(
    ("workers", "cause"),
    [
        ("64", "64 workers cannot share a batch of"),
        ("64..128", "64 workers cannot share a batch of"),
        ("8..2", "the least comes first, as in 2..8"),
        *((text, "a range such as 2..8") for text in ("0..4", "2..", "2-8", "many", "0")),
    ],
)
def test_workers_that_the_batch_cannot_feed_or_that_are_no_range_are_refused(workers, cause):
    with pytest.raises(SpecError, match=cause):
        spec_with(f"resources.workers={workers}")
