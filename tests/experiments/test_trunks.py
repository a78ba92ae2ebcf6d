"""Which steps the members of a sweep may share."""

from hypothesis import given
from hypothesis import strategies as st

from raytrain.data.loading.plans import mixture_of
from raytrain.experiments.trunks import plan_trunks
from raytrain.spec import parse_spec
from raytrain.training.optim.schedules import learning_rate
from tests.support.samples import tiny_spec, tiny_values

SCHEDULES = st.fixed_dictionaries(
    {"kind": st.sampled_from(["wsd", "cosine", "linear"]), "warmup": st.sampled_from([0, 10, 30])},
    optional={
        "decay_start": st.sampled_from([5, 40]),
        "decay_steps": st.sampled_from([10, 0.3]),
        "min_lr": st.just(0),
    },
) | st.just({"kind": "constant", "warmup": 10})
STAGES = st.lists(
    st.sampled_from([(20, 1), (50, 1), (50, 3), (70, 2)]), max_size=2, unique_by=lambda each: each[0]
)


def member(steps, schedule, stages):
    values = tiny_values({"path": "a", "weight": 1}, {"path": "b", "weight": 2}) | {"schedule": schedule}
    values["train"]["steps"] = steps
    values["data"]["stages"] = [
        {"step": step, "weights": {"a": weight, "b": 1}} for step, weight in sorted(stages)
    ]
    return parse_spec(values)


def course(spec, steps):
    return [(learning_rate(spec, step), mixture_of(spec).counts(4 * step)) for step in range(1, steps + 1)]


@given(st.lists(st.builds(member, st.sampled_from([25, 60, 100]), SCHEDULES, STAGES), min_size=2, max_size=8))
def test_a_shared_step_has_the_same_rate_and_data_and_its_carrier_trains_it(specs):
    trunks = plan_trunks(specs)
    for spec, trunk in zip(specs, trunks, strict=True):
        if trunk:
            assert course(spec, trunk.steps) == course(specs[trunk.parent], trunk.steps)
            assert trunk.steps < min(spec.last_step, specs[trunk.parent].last_step)
            assert not trunks[trunk.parent] or trunks[trunk.parent].steps <= trunk.steps


def test_budgets_branch_where_each_decay_begins_and_stages_where_they_differ():
    budgets = [member(steps, {"kind": "wsd", "warmup": 10}, []) for steps in (100, 800, 200, 400)]
    assert plan_trunks(budgets) == [(1, 90), None, (1, 180), (1, 360)]
    staged = [member(100, {"warmup": 10}, [(20, 1), (70, weight)]) for weight in (1, 2)]
    assert plan_trunks(staged) == [None, (0, 70)]


def test_any_other_difference_shares_nothing():
    changes = ("name=a", "train.seed=1", "optimizer.lr=1", "train.log_every=2", "model.dropout=0.1")
    assert plan_trunks([tiny_spec("x", overrides=[change]) for change in changes]) == [None] * 5
