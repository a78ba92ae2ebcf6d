"""Likelihoods against a plain forward pass, and the metrics' intervals."""

import io
import math

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import AutoModelForCausalLM, AutoTokenizer

from raytrain.evaluation.encoding import encode
from raytrain.evaluation.measures import difference
from raytrain.spec.families import FAMILIES
from raytrain.training.models.exported import load_exported
from tests.support.models import measured, task_in, write_model
from tests.support.samples import last_words, minimal_pairs, questions, write_records


def values(result, metric):
    return np.load(io.BytesIO(result.items))[metric][0]


@pytest.fixture
def quiz(tmp_path):
    return task_in(write_records(tmp_path / "quiz.jsonl", questions(30)))


@pytest.mark.parametrize(
    ("family", "changes"),
    [*((family, {}) for family in FAMILIES), ("mistral", {"sliding_window": 6}), ("gemma2", {})],
)
def test_choices_that_share_their_context_score_as_each_does_alone(tmp_path, quiz, family, changes):
    folder = write_model(tmp_path / "model", family, **changes)
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)

    def alone(context, continuation):
        ids, start = torch.tensor(tokenizer.encode(context + continuation)), len(tokenizer.encode(context))
        return (
            model(ids[None, :-1])
            .logits[0]
            .log_softmax(1)[range(len(ids) - 1), ids[1:]][start - 1 :]
            .sum()
            .item()
        )

    quiz.items = quiz.items[:8]
    logs, result = (
        np.array([[alone(*each) for each in item.requests] for item in quiz.items]),
        measured(folder, quiz),
    )
    golds = [item.gold for item in quiz.items]
    assert values(result, "log_likelihood") == pytest.approx(logs[range(8), golds], abs=1e-3)
    assert list(values(result, "acc")) == list(logs.argmax(1) == golds)


def test_a_context_is_computed_once_for_all_choices(tmp_path, quiz):
    tokenizer = AutoTokenizer.from_pretrained(write_model(tmp_path / "model")).backend_tokenizer
    shared, apart = (
        sum(len(t.ids) for t in encode(quiz, tokenizer, 0, 48, most).trees) for most in (2048, 0)
    )
    assert apart - shared >= 2 * sum(len(tokenizer.encode(item.requests[0][0]).ids) for item in quiz.items)


def test_intervals_chance_and_the_difference_of_two_models(tmp_path, quiz):
    a, b = (measured(write_model(tmp_path / name, name), quiz) for name in ("llama", "qwen2"))
    wilson = stats.binomtest(int(values(a, "acc").sum()), 30).proportion_ci(method="wilson")
    assert a.score.intervals["acc"] == pytest.approx(tuple(wilson)) and a.score.chance[
        "acc"
    ] == pytest.approx(1 / 3)
    ours, theirs = (values(each, "log_likelihood") for each in (a, b))
    assert a.score.intervals["log_likelihood"] == pytest.approx(
        tuple(stats.ttest_1samp(ours, 0).confidence_interval())
    )
    found = difference(a, b, "log_likelihood", ("a", "b"))
    assert (found.low, found.high) == pytest.approx(
        tuple(stats.ttest_rel(ours, theirs).confidence_interval()), abs=1e-4
    )
    assert (found.wins, found.losses) == ((ours > theirs).sum(), (ours < theirs).sum())


def test_what_is_too_long_is_cut_from_the_left_and_counted(tmp_path):
    folder, records = write_model(tmp_path / "model"), last_words(40)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    lengths = [len(tokenizer.encode(f"{each['context']} {each['continuation']}")) for each in records]
    result = measured(folder, task_in(write_records(tmp_path / "words.jsonl", records), context=20))
    assert 0 < result.score.truncated == sum(length > 21 for length in lengths) < 40
    assert result.score.metrics["perplexity"] == pytest.approx(
        math.exp(-result.score.metrics["log_likelihood"])
    )


def test_a_model_of_nans_wins_nothing(tmp_path):
    model = load_exported(folder := write_model(tmp_path / "model"))
    model.lm_head.weight.data.fill_(math.nan)
    result = measured(folder, task_in(write_records(tmp_path / "pairs.jsonl", minimal_pairs(5))), model)
    assert result.score.metrics == {"acc": None, "log_likelihood": None}
