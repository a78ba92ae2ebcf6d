"""An early proof holds no grant, so it must give way."""

import time
from unittest.mock import Mock

import pytest

from raytrain.control.assignments import EarlyProof
from raytrain.runtime.worker import proofs
from raytrain.store.attempts import AttemptId
from raytrain.types.fast_paths import ProofTerms
from raytrain.types.runs import Slot
from tests.support.samples import tiny_spec

SLOT = Slot("node", cpus=1)
TERMS = ProofTerms(("fused_loss",), steps=1000, hang_seconds=900)


@pytest.fixture
def proving(monkeypatch):
    """A proof that has named its key, and never ends by itself."""

    def prove_for_ever(spec, batches, device, reporter, store, base_model):
        store.claim("its key")
        while True:
            reporter.heartbeat()
            time.sleep(0.01)

    recorder = Mock()
    monkeypatch.setattr(proofs, "connect_to_recorder", lambda: recorder)
    monkeypatch.setattr(proofs, "choose_plan", prove_for_ever)
    future = proofs.early_prover.start(EarlyProof(tiny_spec("unread").to_json(), SLOT, TERMS, "its shape"))
    while not (recorder.known_trials.called or future.done()):
        time.sleep(0.01)
    yield future
    proofs.early_prover.give_way()


def claim(key):
    recorder = Mock(claim_proof=lambda *_: [])
    return proofs.AttemptProofs(recorder, AttemptId("a", 1), TERMS, SLOT).claim(key)


def test_an_attempt_that_needs_the_same_proof_waits_for_it(proving):
    proofs.early_prover.give_way(unless_of="its shape")
    assert claim("its key") is None
    assert not proving.done()


@pytest.mark.parametrize("affinity", [None, "another shape"])
def test_it_has_ended_before_any_other_attempt_starts(proving, affinity):
    proofs.early_prover.give_way(unless_of=affinity)
    assert proving.result(timeout=0) is None
    assert claim("its key") == []


def test_it_gives_way_to_a_run_of_its_shape_that_needs_another_proof(proving):
    assert claim("another key") == []
    assert proving.done()
