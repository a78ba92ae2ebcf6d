"""From `preparing` to `queued`, with the real token cache and no Ray."""

import errno
import logging

import pytest

from raytrain.control.models.weights import Weights
from raytrain.control.runs.preparation import Preparation
from raytrain.types.status import ClusterView, MachineType
from tests.support.local_cache import cache_of
from tests.support.samples import tiny_values, write_corpus
from tests.support.service import eventually


@pytest.fixture
def submit(api, tmp_path):
    values = tiny_values(write_corpus(tmp_path / "corpus.txt", 200))
    return lambda **more: api.post("/runs", json={"spec": values | more}).json()["id"]


@pytest.fixture
def prepare(home, store):
    preparation = Preparation(home, store, cache_of(home, store))

    def until(run, condition=lambda run: run.state != "preparing"):
        eventually(lambda: preparation.advance() or condition(store.views.get(run)), 30, 0.01)
        return store.views.get(run)

    return until


def have_nodes(store, count):
    store.cluster.set_view(ClusterView(machine_types=[MachineType(2, 0, None, None, count)]))


def test_a_run_whose_second_node_is_away_while_it_prepares_is_queued_as_it_was_admitted(
    store, submit, prepare
):
    have_nodes(store, 2)
    pair, auto = submit(resources={"workers": 2, "cpus": 2}), submit(resources={"workers": 2})
    have_nodes(store, 1)
    assert prepare(pair).state == prepare(auto).state == "queued"
    assert store.runs.demand(auto).cpus == 2


def test_a_run_whose_machines_were_not_recorded_waits_for_them(store, submit, prepare):
    have_nodes(store, 2)
    store.runs.set_machines(run := submit(resources={"workers": 2, "cpus": 2}), [])
    have_nodes(store, 1)
    assert prepare(run, lambda run: "waiting for machines" in run.reason).state == "preparing"
    have_nodes(store, 2)
    assert prepare(run).state == "queued"


def test_a_full_disk_during_a_fetch_holds_up_that_run_alone_and_only_until_there_is_space(
    store, submit, prepare, monkeypatch, caplog
):
    restored, later, free = submit(), submit(), []

    def fetch(_, run):
        if run == restored and not free:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Weights, "prepare", fetch)
    with caplog.at_level(logging.WARNING):
        assert prepare(later).state == "queued"
        assert prepare(restored, lambda run: "disk is full" in run.reason).state == "preparing"
    assert caplog.text.count(f"{restored} waits for disk space") == 1
    free.append(True)
    assert prepare(restored).state == "queued"
