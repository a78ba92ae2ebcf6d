"""A new objective is one module and one section of the spec. This file is both, as the architecture shows."""

import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from raytrain.spec import Spec
from raytrain.spec.sections.factories import ObjectiveSection
from raytrain.spec.step_plans import shape_of
from raytrain.training.building import build_learner
from raytrain.training.fast import graphs
from raytrain.training.objectives.next_token import IGNORED, NextToken, cross_entropy
from raytrain.training.process_group import ProcessGroup
from tests.support import graph_stand_in
from tests.support.samples import tiny_spec


class ZLoss(NextToken):
    @classmethod
    def from_spec(cls, spec, model, plan, packed, eos_id):
        objective = super().from_spec(spec, model, plan, packed, eos_id)
        objective.weight = spec.z_loss.weight
        return objective

    def training_loss(self, logits, targets):
        penalties = logits.logsumexp(1).square() * (targets != IGNORED)
        return cross_entropy(logits, targets) + self.weight * penalties.sum()


class ZLossSection(ObjectiveSection):
    objective = "z_loss:ZLoss"
    weight: float = 1e-4


class SpecWithZLoss(Spec):
    z_loss: ZLossSection | None = None


@pytest.fixture(autouse=True)
def _its_module(monkeypatch):
    monkeypatch.setitem(sys.modules, "z_loss", sys.modules[__name__])


def with_z_loss(spec, weight):
    return SpecWithZLoss.model_validate(spec.to_json() | {"z_loss": {"weight": weight}})


@pytest.fixture
def z_loss_bench(bench):
    def with_weight(weight):
        run = bench("checkpoint.every=5")
        run.pinned = replace(run.pinned, spec=with_z_loss(run.pinned.spec, weight))
        return run

    return with_weight


def test_its_loss_is_trained_on_and_validation_stays_the_cross_entropy(bench, z_loss_bench):
    plain = bench("checkpoint.every=5", "train.fused_loss=false").train()
    weightless = z_loss_bench(0).train()
    assert weightless.result() == plain.result()
    assert weightless.reasons["fused_loss"] == "the run has another objective than the plain loss"
    penalised = z_loss_bench(0.1).train()
    # At first the logits are near 0, so their log-sum-exp is near the log of the vocabulary's size.
    penalty = penalised.values("loss")[0] - plain.values("loss")[0]
    assert penalty == pytest.approx(0.1 * np.log(257) ** 2, rel=0.02)
    assert penalised.result()[1] != plain.result()[1]
    assert penalised.records[-1]["val_loss"] < penalised.records[-1]["loss"] - 1


def test_it_resumes_bit_for_bit(z_loss_bench):
    assert z_loss_bench(0.1).train(stop_at=7).train().result() == z_loss_bench(0.1).train().result()


def test_a_cuda_graph_replays_it(monkeypatch):
    monkeypatch.setattr(graphs, "record", graph_stand_in.record)
    spec = with_z_loss(tiny_spec("unread"), 0.1)
    batch = np.random.default_rng(0).integers(0, 257, (4, 33))
    graphed, eager = (build_learner(spec, 256, torch.device("cpu"), ProcessGroup()) for _ in range(2))
    graphed.capture(batch[::-1].copy())
    for step in (1, 2):
        torch.testing.assert_close(graphed.step(step, batch, 1e-3), eager.step(step, batch, 1e-3))


def test_it_shares_no_proof_with_a_plain_run():
    assert shape_of(with_z_loss(tiny_spec("unread"), 0.1)) != shape_of(tiny_spec("unread"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("train.fused_loss=true", "not that of z_loss"),
        ("loss.factory=own.py:loss", "a run has one objective"),
    ],
)
def test_what_does_not_go_with_it_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        with_z_loss(tiny_spec("unread", overrides=[change]), 0.1)
