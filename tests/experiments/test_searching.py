"""From a sweep's words to its members."""

import random
import statistics

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.client.experiments import members_of
from raytrain.errors import BadInput
from raytrain.experiments import searching
from tests.support.samples import tiny_values


def members(*vary, seeds=1, budget=None, search_seed=0):
    return members_of(tiny_values("x"), vary, seeds, budget, search_seed)[1]


def points(*vary, **options):
    return [point for point, _ in members(*vary, **options)]


def test_a_grid_has_typed_values_and_one_value_applies_to_all():
    found = members(
        "optimizer.lr=1e-3, 3e-3,0.001",
        "train.tokens=1k,2k",
        "optimizer.betas=[0.8,0.9]",
        "name=a,b",
        seeds=2,
    )
    assert len(found) == 8 and found[-1][0] == {"optimizer.lr": 0.003, "train.tokens": 2000, "train.seed": 1}
    assert {loaded.spec.optimizer.betas for _, loaded in found} == {(0.8, 0.9)}
    assert found[-1][1].spec.name == "a,b-lr=0.003,tokens=2000,seed=1" and found[-1][1].spec.train.steps == 16


def test_values_may_be_mappings_and_patterns():
    assert points("data.tokenizer=bytes,{train: 300}") == [
        {"data.tokenizer": each} for each in ("bytes", {"train": 300})
    ]
    assert points("data.sources.0=*.txt,*.md") == [{"data.sources.0": each} for each in ("*.txt", "*.md")]


def test_ranges_are_drawn_by_their_kind_and_by_the_seed():
    ranges = ("optimizer.lr=log:1e-5:1e-1", "model.dropout=uniform:0:0.5", "model.layers=int:1:3")
    drawn = points(*ranges, budget=200)
    assert drawn == points(*ranges, budget=200) and drawn[:3] != points(*ranges, budget=3, search_seed=1)
    assert 80 < sum(point["optimizer.lr"] < 1e-3 for point in drawn) < 120
    assert 80 < sum(point["model.dropout"] < 0.25 for point in drawn) < 120
    assert {point["model.layers"] for point in drawn} == {1, 2, 3} and len(points(ranges[2], budget=9)) == 3


@pytest.mark.parametrize("recipe", ["classic", "tuned"])
def test_the_optimizer_can_be_swept(recipe):
    found = members("optimizer.name=adamw,muon", f"recipe={recipe}")
    assert [loaded.spec.optimizer.name for _, loaded in found] == ["adamw", "muon"]
    assert [bool(loaded.spec.optimizer.muon_head) for _, loaded in found] == [False, recipe == "tuned"]


@pytest.mark.parametrize(
    ("key", "given", "values"),
    [
        ("data.sources.0.column", "text, body", ["text", "body"]),
        ("data.sources.0.revision", "1.10,007", ["1.10", "007"]),
        ("data.sources.0.subset", "10k,1m", ["10k", "1m"]),
        ("data.sources.0.template", "{title}, {body}", ["{title}, {body}"]),
        ("data.sources.0.separator", ["1k", ","], ["1k", ","]),
        ("data.stages.0.weights.prompt", "0.5,2", [0.5, 2]),
        ("loss.options.name", "focal,plain", ["focal", "plain"]),
        ("stop.time", "10m,20m", ["10m", "20m"]),
    ],
)
def test_values_are_read_as_their_key_takes_them(key, given, values):
    assert searching.axis_of(key, given) == values


@pytest.mark.parametrize(
    ("key", "text", "low", "high", "kind"),
    [
        ("train.batch_size", "log:4:64", 4, 64, int),
        ("train.micro_batch_size", "uniform:1:3", 1, 3, int),
        ("train.tokens", "log:1M:10M", 10**6, 10**7, int),
        ("train.steps", "uniform:10000:10009", 10000, 10009, int),
        ("data.tokenizer.train", "log:300:900", 300, 900, int),
        ("data.sources.0.shuffle_window", "log:10:99.5", 10, 99, int),
        ("model.config.max_position_embeddings", "log:64:512", 64, 512, int),
        ("schedule.warmup", "uniform:0:50", 0, 50, int),
        ("schedule.warmup", "uniform:0.5:1", 0.5, 1, float),
        ("optimizer.clip", "log:1:4", 1, 4, float),
        ("optimizer.betas.0", "uniform:0.8:0.9", 0.8, 0.9, float),
        ("stop.time", "uniform:1m:2m", 60, 120, float),
        ("loss.options.gamma", "uniform:1:3", 1, 3, float),
    ],
)
def test_a_range_draws_the_numbers_that_its_key_takes(key, text, low, high, kind):
    drawn = [point[key] for point in searching.points_of({key: searching.axis_of(key, text)}, 40, 1, 0)]
    assert {type(value) for value in drawn} == {kind}
    assert all(low <= value <= high for value in drawn)
    assert len(drawn) == (min(40, high - low + 1) if kind is int else 40)


def test_whole_numbers_keep_the_ranges_scale():
    axis = searching.axis_of("train.batch_size", "log:4:1024")
    rng = random.Random(0)
    assert 50 < statistics.median(axis.draw(rng) for _ in range(1000)) < 75


def test_only_widths_that_the_heads_divide_are_drawn():
    widths = [point["model.hidden"] for point in points("model.hidden=log:16:256", budget=6)]
    assert len(set(widths)) == 6
    assert all(width % 4 == 0 for width in widths)
    with pytest.raises(BadInput, match="heads do not divide"):
        members("model.heads=int:5:7", budget=2)


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["optimizer.lr=log:1e-4:1e-2"], "needs a budget"),
        (["optimizer.lr=log:0:1"], "above 0"),
        (["optimizer.lr=uniform:a:b"], "a range is uniform:LOW:HIGH"),
        (["train.batch_size=log:4.2:4.8"], "no whole number from 4.2 to 4.8"),
        (["schedule.warmup=log:0.1:50"], "Give both ends alike"),
        (["optimizer.name=int:1:2"], "takes no range"),
        (["optimizer.lr"], "expected key=values"),
        (["model.heads=2,3"], "3 heads do not divide"),
        ([f"model.k{n}=1,2,3,4,5,6,7,8,9" for n in range(30)], "1,000 members at most"),
    ],
)
def test_a_bad_sweep_is_refused_with_its_cause(vary, message):
    with pytest.raises(BadInput, match=message):
        members(*vary)


WORDS = [*",,:[]{}'*& ", "1", "-2", ".5", "1e308", "-1e308", "1e999", "2k", ".nan", "a", "1: 2", "a: 2"]
TAGS = ["!!int ", "!!set {a}", "!!binary YQ==", "!!omap ", "]: [", "]\n--- [", "] #"]
TEXTS = st.lists(st.sampled_from(WORDS + TAGS), max_size=5).map("".join)
RANGES = st.tuples(st.sampled_from(["log", "int", "Uniform"]), *[st.sampled_from(WORDS[-11:])] * 2).map(
    ":".join
)


KEYS = st.sampled_from(["a.b", "train.steps", "schedule.warmup", "stop.time"])


@given(key=KEYS, text=TEXTS | RANGES | st.text(max_size=9))
def test_any_axis_gives_points_or_a_refusal(key, text):
    try:
        axes = {key: searching.axis_of(key, text)}
    except BadInput as refusal:
        assert key in str(refusal)
    else:
        drawn = searching.points_of(axes, budget=3, seeds=1, search_seed=0)
        assert 1 <= len({(searching.label_of(each), *searching.as_overrides(each)) for each in drawn}) <= 3
