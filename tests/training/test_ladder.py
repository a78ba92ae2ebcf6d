"""Which rung is taken, and what the trials find."""

import numpy as np
import pytest
import torch

from raytrain.spec.families import FAMILIES
from raytrain.spec.step_plans import plan_of
from raytrain.training.auto import resolve_auto
from raytrain.training.fast import graphs, trials
from raytrain.training.fast.proof import Ladder
from raytrain.training.objectives import fused_loss
from raytrain.types.fast_paths import Trial
from tests.support import graph_stand_in
from tests.support.samples import tiny_spec

F, C, G = ALL = "fused_loss", "compile", "cuda_graph"


def climbed(results, steps=10**6, known=(), room=100):
    """`results` has the seconds or the fault for each rung, by its paths or else by its last."""
    tried = []

    def try_out(paths):
        tried.append(paths)
        result = results.get(paths) or results[paths[-1] if paths else "plain"]
        if isinstance(result, str):
            return Trial(paths, result, room if "memory" in result else None)
        return Trial(paths, step_seconds=result, peak_bytes=50)

    best, paths = Ladder(known, try_out, room, steps).climb((), ALL)
    assert [path.name for path in paths if path.used] == list(best.paths)
    return best.paths, {path.name: path.reason for path in paths}, tried


@pytest.mark.parametrize(
    ("results", "taken", "name", "reason"),
    [
        ((0.04, 0.03, 0.02, 0.01), ALL, G, "4.00 times the plain speed"),
        ((0.04, 0.03, 0.02, 0.0199), (F, C), G, "no faster: 19.9 ms a step against 20.0"),
        ((0.04, 0.05, 0.02, 0.03), (F, C), F, "0.80 times"),
        ((0.04, 0.05, 0.06, 0.05), (), C, "no faster"),
        ((0.04, 0.03, "it crashed", 0.01), (F, G), C, "it crashed"),
        (("out of memory", 0.05, 0.06, 0.06), (F,), F, "the run fits in memory only with it"),
        (("it hung", 0.01, 0.01, 0.01), (), G, "it has no proof: it hung"),
    ],
)
def test_the_fastest_sound_rung_is_taken(results, taken, name, reason):
    only_graphed = {} if results[2] == "it crashed" else {(F, G): 1.0}
    paths, reasons, _ = climbed(dict(zip(("plain", *ALL), results, strict=True)) | only_graphed)
    assert paths == taken and reason in reasons[name]


def test_without_a_clock_every_sound_rung_is_taken():
    assert climbed({"plain": 1, F: 2, C: 3, G: "wrong"}, steps=None)[0] == (F, C)


def test_compiling_must_be_repaid_which_takes_less_once_its_code_is_there():
    results = {"plain": 0.04, F: 0.03, C: 0.02, (F, G): 0.02, ALL: 0.01}
    paths, reasons, tried = climbed(results, steps=2000)
    assert (paths, tried) == ((F, G), [(), (F,), (F, G)])
    assert "too short" in reasons[C]
    assert climbed(results, steps=2000, known=[Trial((F, C), step_seconds=0.02)])[0] == ALL


def test_compiling_is_judged_by_the_graphed_steps_time():
    """Eagerly these steps take ten minutes, and as a graph twenty seconds."""
    results = {"plain": 0.04, F: 0.03, C: 0.02, (F, G): 0.001, ALL: 0.0006}
    assert climbed(results, steps=20_000)[0] == (F, G)
    assert climbed(results | {(F, G): "it crashed"}, steps=20_000)[0] == ALL
    assert climbed(results, steps=500_000)[0] == ALL


@pytest.mark.parametrize("with_all", [0.01, "it crashed"])
def test_a_graph_alone_is_taken_where_compiled_code_adds_nothing_to_it(with_all):
    paths, reasons, _ = climbed({"plain": 0.04, F: 0.03, C: 0.02, (F, G): 0.01, ALL: with_all})
    assert paths == (F, G)
    assert "no faster" in reasons[C]


def test_a_known_trial_is_not_repeated_unless_it_lacked_memory_that_is_there_now():
    known = [Trial((), step_seconds=1, peak_bytes=150), Trial((F,), "out of memory", 100)]
    results = {F: 0.5, C: "wrong", G: "wrong"}
    assert climbed(results, known=known, room=200)[::2] == ((F,), [(F,), (F, G), (F, C)])
    assert climbed(results, known=known)[2] == [(G,), (C,)]


@pytest.fixture
def rig(monkeypatch):
    monkeypatch.setattr(trials, "TIMED_SECONDS", 1e-6)
    monkeypatch.setattr(graphs, "record", graph_stand_in.record)

    def for_spec(*changes):
        spec = tiny_spec("unread", overrides=["model.dropout=0.1", "train.micro_batch_size=3", *changes])
        batch = np.random.default_rng(0).integers(0, 257, (4, 33))
        spec = resolve_auto(spec, torch.device("cpu"))
        made = trials.TrialRunner(trials.TrialInput(spec.to_json(), plan_of(spec), batch, eos_id=256))
        assert made.run(()).fault is None
        return made

    return for_spec


@pytest.mark.parametrize(
    "changes",
    [
        *([f"model.family={name}", "train.precision=bf16"] for name in FAMILIES),
        ["train.precision=fp16"],
        ["optimizer.name=muon", "model.output_init=0"],
    ],
    ids=" ".join,
)
def test_sound_paths_pass(rig, changes):
    trial = rig(*changes).run((F, G))
    assert trial.fault is None and trial.gradient_error < 0.03 and trial.step_seconds > 0


@pytest.mark.parametrize(("precision", "factor"), [("fp32", 1.001), ("bf16", 1.05)])
def test_one_slightly_wrong_gradient_is_found(rig, precision, factor, monkeypatch):
    made, backward = (
        rig(f"train.precision={precision}", "model.config.tie_word_embeddings=false"),
        fused_loss._ChunkedLoss.backward,
    )

    def wrong(*arguments):
        hidden_grad, weight_grad, *rest = backward(*arguments)
        return hidden_grad, factor * weight_grad, *rest

    monkeypatch.setattr(fused_loss._ChunkedLoss, "backward", staticmethod(wrong))
    assert made.run((F,)).fault.startswith("its gradient of lm_head.weight is off by")


def test_a_graph_that_keeps_its_batch_or_its_rate_is_found(rig, monkeypatch):
    made = rig()
    replay = graphs.GraphedCall.__call__

    def replay_with_the_old_batch(graph, _):
        return replay(graph, *graph._inputs)

    with monkeypatch.context() as patch:
        patch.setattr(graphs.GraphedCall, "__call__", replay_with_the_old_batch)
        assert "its gradient of" in made.run((G,)).fault
    monkeypatch.setattr("raytrain.training.optim.optimizer.ModelOptimizer.set_rate", lambda *_: None)
    assert "its steps lower the loss by 0.00%" in made.run((G,)).fault
