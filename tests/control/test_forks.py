"""A fork goes on as its parent began, also where the rules have changed since."""

import pytest

from raytrain.control.models.forks import Parent, resolve_fork
from raytrain.data.loading.plans import DataPlan, PlannedSource
from raytrain.errors import SpecError
from raytrain.spec import parse_spec
from raytrain.spec.budgets import with_samples
from raytrain.spec.configs import adopt, config_of
from tests.support.samples import tiny_spec

SHAPE = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
BASE = {"model_type": "llama", "vocab_size": 257, "rope_parameters": {"rope_theta": 5e5}, **SHAPE}


def parent_of(spec, preparation, submitted=None):
    source = PlannedSource("old", "key", "recipe", None, 0, False, preparation=preparation)
    return Parent(
        "run", 10, spec, submitted or spec, DataPlan("tokenizer", 256, (source,), base_model="base")
    )


def test_the_parents_sources_keep_their_preparation_and_a_new_one_gets_the_newest():
    theirs, fork = tiny_spec("old"), tiny_spec("old", "new")
    forked = [resolve_fork(fork.model_copy(deep=True), parent_of(theirs, n)) for n in (1, 2, 3)]
    assert [[source.preparation for source in spec.data.sources] for spec in forked] == [
        [1, None],
        [2, None],
        [None, None],
    ]


def test_a_setting_that_the_parent_ignored_takes_no_effect_in_what_goes_on_from_it():
    written = tiny_spec("old", overrides=["model={from: a/b, config: {rope_theta: 1000000}}"])
    values = adopt(written, BASE).to_json()
    values["model"]["config"] |= {
        "rope_parameters": {"rope_theta": 5e5},
        "rope_theta": 1_000_000,
    }  # as 0.1.0 did
    theirs = parse_spec(values)
    assert (
        resolve_fork(written.model_copy(deep=True), parent_of(theirs, 1, written)).model.config
        == theirs.model.config
    )
    tuned = adopt(
        tiny_spec("old", overrides=["model={from: run}"]), config_of(theirs, 256) | {"model_type": "llama"}
    )
    assert adopt(tuned, BASE).model.config["rope_parameters"] == {"rope_theta": 5e5}


def test_a_fork_of_a_run_in_epochs_keeps_its_mixture_and_needs_more_to_train():
    submitted = tiny_spec("old", "other", overrides=["train.epochs=1"])
    parent = parent_of(with_samples(submitted, [30, 10]), 3, submitted)

    def forked(change):
        return resolve_fork(tiny_spec("old", "other", overrides=[change]), parent)

    assert [source.weight for source in forked("train.steps=50").data.sources] == [30, 10]
    assert forked("train.epochs=2").train.epochs == 2
    with pytest.raises(SpecError, match=r"nothing to train: raise train\.epochs"):
        forked("train.epochs=1")


def test_a_fork_of_a_timed_run_goes_by_its_own_clock():
    parent = tiny_spec("old", overrides=["train.time=60", "train.pace=[[1, 0, 50]]"])
    assert resolve_fork(parent.model_copy(deep=True), parent_of(parent, 3)).train.pace is None
