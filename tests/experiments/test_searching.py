"""From a sweep's words to its members."""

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


@pytest.mark.parametrize(
    ("vary", "message"),
    [
        (["optimizer.lr=log:1e-4:1e-2"], "needs a budget"),
        (["optimizer.lr=log:0:1"], "above 0"),
        (["optimizer.lr=uniform:a:b"], "a range is uniform:LOW:HIGH"),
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


@given(text=TEXTS | RANGES | st.text(max_size=9))
def test_any_axis_gives_points_or_a_refusal(text):
    try:
        axes = {"a.b": searching.axis_of("a.b", text)}
    except BadInput as refusal:
        assert "a.b" in str(refusal)
    else:
        drawn = searching.points_of(axes, budget=3, seeds=1, search_seed=0)
        assert 1 <= len({(searching.label_of(each), *searching.as_overrides(each)) for each in drawn}) <= 3
