"""What the service does with proofs. The cards are made up."""

import time

import pytest

from raytrain.control.assignments import Ending
from raytrain.control.fitting import fast_paths
from raytrain.control.fitting.resources import job_size, refitted
from raytrain.control.kinds import kind_of
from raytrain.control.runs.endings import end_attempt
from raytrain.control.specs import spec_of
from raytrain.spec import load_spec
from raytrain.spec.cost import GIB
from raytrain.types.fast_paths import FAST_PATHS, FastPath, PathChoice, StepPlan, Trial
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome, Slot
from raytrain.types.status import ClusterView, MachineType

CARD, ALL = MachineType(16, 1, "Card", 24 * GIB, 1), ("fused_loss", "compile", "cuda_graph")
SHARE = Slot("node", 0, 0, 0.25, 6 * GIB)
ASSERT = Ending(Outcome.FAILED, "CUDA error: device-side assert triggered", is_step_fault=True)


@pytest.fixture
def queued(store):
    store.cluster.set_view(ClusterView(machine_types=[CARD]))

    def submit(*changes):
        spec = load_spec({"data": {"sources": ["x"]}, "train": {"steps": 5000}}, changes).spec
        run = store.runs.create(spec.to_json(), job_size(spec, [CARD], resolve=False), "alice", None)
        store.runs.set_size(run, refitted(store, run, spec))
        store.runs.transition(run, Trigger.READY, None)
        return run

    return submit


def start(store, run):
    return store.attempts.start(run, "worker", [SHARE], "here")


def prove(store, run, paths=ALL, peak=GIB):
    attempt, spec = start(store, run), spec_of(store, run)
    store.proofs.claim("key", attempt)
    for count in range(len(paths) + 1):
        store.proofs.note_trial("key", trial := Trial(paths[:count], step_seconds=0.004, peak_bytes=peak))
    plan = StepPlan("bf16", spec.train.micro_batch_size, fast_paths=paths)
    chosen = [FastPath(name, name in paths, "proved") for name in FAST_PATHS]
    fast_paths.note_plan(store, run, plan, PathChoice(chosen, "key", "Card", trial))
    return attempt


def faults_known(store, queued):
    attempt = start(store, queued())
    faults = [trial.paths for trial in store.proofs.claim("key", attempt) if trial.fault]
    store.proofs.release(attempt.run)
    return sorted(faults, key=len)


def test_one_run_proves_at_a_time_until_it_has_chosen_or_ended(home, store, queued):
    first, second, third = (start(store, queued()) for _ in range(3))
    assert store.proofs.claim("key", first) == [] and store.proofs.claim("key", second) is None
    store.proofs.note_trial("key", Trial(()))
    end_attempt(home, store, first, Ending(Outcome.LOST), 0)
    assert store.proofs.claim("key", second) == [Trial(())] and store.proofs.claim("key", third) is None


def test_faults_take_a_run_down_rung_by_rung_and_one_that_stays_was_no_rungs(
    home, store, queued, monkeypatch
):
    attempt = prove(store, run := queued())
    for left in (2, 1, 0):
        end_attempt(home, store, attempt, ASSERT, 0)
        assert [path.name for path in store.views.detail(run).fast_paths if path.used] == list(ALL[:left])
        assert [name for name in ALL if store.runs.spec(run)["train"][name]] == list(ALL[:left])
        attempt = start(store, run)
        assert store.attempts.open(run)[0].failures == 0
    assert faults_known(store, queued) == [ALL[:1], ALL[:2], ALL]
    with monkeypatch.context() as next_month:
        next_month.setattr(time, "time", lambda now=time.time(): now + 30 * 86400)  # noqa: B008
        assert faults_known(store, queued) == []
    end_attempt(home, store, attempt, ASSERT, 0)
    assert store.views.get(run).state == "failed" and faults_known(store, queued) == []


def test_a_path_that_the_spec_turns_on_fails_the_run(home, store, queued):
    end_attempt(home, store, prove(store, run := queued("train.compile=true"), ("compile",)), ASSERT, 0)
    ended = store.views.get(run)
    assert ended.state == "failed" and ended.reason.endswith("(the spec turns on train.compile)")


def test_measures_replace_the_estimates(store, queued):
    wide = "model.vocab=50304", "train.seq_len=1024", "train.batch_size=64"
    first, waiting = queued(*wide), queued(*wide, "optimizer.lr=1e-4")
    before = store.runs.size(waiting)
    prove(store, first)
    fast_paths.resize_waiting(store, first)
    after, new = store.runs.size(waiting), store.runs.size(queued(*wide))
    assert before.demand.gpu_bytes > 15 * GIB and after.demand.gpu_bytes == int(1.85 * GIB)
    assert before.spec["train"] == after.spec["train"] and after.spec["train"]["micro_batch_size"] < 64
    assert new.spec["train"]["micro_batch_size"] == 64
    assert store.views.get(first).seconds_left == pytest.approx(5000 * 0.004)
    assert store.runs.demand(queued(*wide, "train.fused_loss=false")).gpu_bytes > 15 * GIB


@pytest.mark.parametrize("outcome", [Outcome.YIELDED, Outcome.INTERRUPTED, Outcome.LOST])
def test_a_run_shares_a_process_again_unless_it_may_have_brought_one_down(store, queued, outcome):
    run = queued()
    attempt = store.attempts.start(run, "worker", [SHARE], "here")
    store.attempts.close(attempt, outcome, None, 0.0)
    assert kind_of(store, run).launch(store, run, [SHARE]).may_share_process == (outcome is Outcome.YIELDED)


def test_runs_share_a_process_only_where_they_may_have_a_graph(store, queued):
    def shares(*changes):
        return kind_of(store, run := queued(*changes)).launch(store, run, [SHARE]).may_share_process

    assert store.cluster.settings().share_processes and shares()
    assert not shares("train.cuda_graph=false") and not shares("train.steps=10")
    prove(store, queued(), ("fused_loss",))
    assert not shares() and shares("train.cuda_graph=true")
    store.cluster.change_settings(proof="off")
    assert not shares("train.seq_len=128")
