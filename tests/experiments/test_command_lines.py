"""A sweep's command lines, and which way a metric ranks."""

import pytest

from raytrain import BadInput
from raytrain.experiments.command_lines import command_lines
from raytrain.experiments.directions import direction_of


def lines(command, *axes, seeds=1, budget=None):
    return command_lines(command, axes, seeds, budget, search_seed=0)


def test_every_combination_gets_each_seed_and_its_values_as_they_were_typed():
    found = lines(
        ["t", "--lr={lr}", "{v}", "{fixed}", "o/{seed}"], "lr=1e-3,0.5", "v=1.10,007", "fixed=x", seeds=2
    )
    assert len(found) == 8
    assert found[0] == (["t", "--lr=1e-3", "1.10", "x", "o/0"], {"lr": 0.001, "v": "1.10", "seed": 0})
    assert found[-1] == (["t", "--lr=0.5", "007", "x", "o/1"], {"lr": 0.5, "v": "007", "seed": 1})


@pytest.mark.parametrize("value", ["a b", "$(touch x); `y`", "{seed}", "'\"\\1", "a,b", "", "é\n"])
def test_a_value_stays_one_argument_and_is_not_read_again(value):
    first, _ = command_lines(["t", "{x}"], {"x": [value, "other"]}, 1, None, 0)
    assert first.arguments == ["t", value]


def test_other_braces_stay_and_double_ones_escape():
    (line,) = lines(["t", '{"a":{"lr":{lr}}}', "{{HOME}}", "{}", "{1,2}"], "lr=3")
    assert line.arguments == ["t", '{"a":{"lr":3}}', "{HOME}", "{}", "{1,2}"]


def test_draws_are_seeded_and_within_their_ranges():
    drawn = lines(["t", "{lr}", "{name}"], "lr=log:1e-4:1e-2", "name=int:1:9", budget=20)
    assert drawn == lines(["t", "{lr}", "{name}"], "lr=log:1e-4:1e-2", "name=int:1:9", budget=20)
    assert len({tuple(line.arguments) for line in drawn}) == 20
    for (_, rate, whole), overrides in drawn:
        assert 1e-4 <= float(rate) <= 1e-2
        assert overrides == {"lr": float(rate), "name": int(whole)}


@pytest.mark.parametrize(
    ("axes", "seeds", "expected"), [((), 1, "0"), (["seed=7"], 2, "78"), (["seed=3,1"], 1, "31")]
)
def test_seeds_count_from_zero_unless_they_are_given(axes, seeds, expected):
    assert [line.arguments[1] for line in lines(["t", "{seed}"], *axes, seeds=seeds)] == list(expected)


@pytest.mark.parametrize(
    ("command", "axes", "seeds", "cause"),
    [
        ("t {lr} {rate}", ["lr=1,2"], 1, "has {rate}, but no axis is named rate; there are: lr, seed"),
        ("t {lr}", ["lr=1,2", "wd=0,1"], 1, "no argument of the command has {wd}"),
        ("t {lr}", ["lr=1,2"], 3, "no argument of the command has {seed}"),
        ("t {lr:.3f}", ["lr=1,2"], 1, "takes no format"),
        ("t {lr}", ["lr="], 1, "lr has no value"),
        ("t {lr}", ["lr=log:1:2"], 1, "a range needs a budget"),
        ("t {seed}", ["seed=1,2"], 2, "either vary seed"),
        ("t {seed}", ["seed=a"], 1, "whole numbers"),
        ("t {seed}", [], 501, "500 members at most"),
        ("t", ["a b=1"], 1, "cannot name an axis"),
    ],
)
def test_a_sweep_that_would_not_do_what_was_meant_is_refused(command, axes, seeds, cause):
    with pytest.raises(BadInput) as refusal:
        lines(command.split(), *axes, seeds=seeds)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("direction", "names"),
    [
        ("max:", "eval_accuracy eval/f1_macro acc_top5 eval_exact_match rougeL tokens_per_second max:loss"),
        ("max:", "eval/quiz/acc_norm eval/quiz/log_likelihood val_accuracy/loss"),
        ("min:", "val_loss test_bpb eval_wer reward_loss step_ms val_loss/acc min:accuracy"),
        ("min:", "eval/quiz/perplexity eval/quiz/loss eval/quiz/bits_per_byte"),
        (None, "reward_std brier_score neg_loss kl entropy score"),
    ],
)
def test_a_name_ranks_only_where_it_is_clear(direction, names):
    assert {name: direction_of(name) for name in names.split()} == dict.fromkeys(names.split(), direction)
