"""What the service makes of a range of workers: measuring, resizing, and the way back from a bad size."""

import time

import pytest

from raytrain.control.accounts.usage import current_accounts
from raytrain.control.assignments import Ending
from raytrain.control.fitting import fast_paths, sizes
from raytrain.control.fitting.sizes import Sizes
from raytrain.control.isolation import Isolation
from raytrain.control.kinds import kind_of
from raytrain.control.runs.endings import record_ending
from raytrain.control.runs.snapshots import snapshot_of
from raytrain.control.specs import spec_of
from raytrain.errors import DIVERGED
from raytrain.scheduling import plan
from raytrain.scheduling.snapshot import Device, Node
from raytrain.spec import load_spec
from raytrain.spec.step_plans import plan_of
from raytrain.store.attempts import Report
from raytrain.types.fast_paths import PathChoice
from raytrain.types.lifecycle import Trigger
from raytrain.types.provenance import SizeSpan
from raytrain.types.runs import Outcome, YieldCause
from raytrain.types.status import ClusterView, MachineType, WorkerStatus

NODES = [Node("node", 8, tuple(map(Device, range(4))), host="box")]
TOKENS_PER_STEP = 128


class Lab:
    """The scheduler's part, with no Ray and no worker."""

    def __init__(self, api, store, values):
        self.api = api
        self.store = store
        self.values = values
        self.sizes = Sizes(store, Isolation(store))
        gpus = [WorkerStatus("node", "box", f"gpu:{index}", "GPU", 1, 0, "idle", []) for index in range(4)]
        store.cluster.set_view(ClusterView(gpus, machine_types=[MachineType(8, 4, None, None, 1)]))
        store.cluster.change_settings(min_run_seconds=0)

    def start(self, *changes):
        elastic = ("train.steps=1M", "resources={gpu: 1, workers: auto}")
        spec = load_spec(self.values, [*elastic, *changes]).spec.to_json()
        run = self.api.post("/runs", json={"spec": spec}).json()["id"]
        self.store.runs.transition(run, Trigger.READY, None)
        self.cycle()
        return run

    def cycle(self):
        store = self.store
        elastic = self.sizes.follow(store.attempts.open(), NODES)
        now = time.time()
        decided = plan(snapshot_of(store, store.queue.waiting(), NODES, frozenset(), now, elastic), now)
        for start in decided.starts:
            store.attempts.start(start.run, "worker", start.slots, "here")
        for resize in decided.resizes:
            store.attempts.resize(*resize)
        return decided

    def attempt(self, run):
        return self.store.attempts.open(run)[0]

    def train(self, run, step_seconds, steps=30, first=None):
        attempt = self.attempt(run).id
        first = self.store.views.get(run).step if first is None else first
        self.store.attempts.begin(attempt, first)
        speed = TOKENS_PER_STEP / step_seconds
        records = [{"step": first + n, "loss": 1.0, "tokens_per_second": speed} for n in range(1, steps + 1)]
        self.store.attempts.report(attempt, Report(1, first + steps, 1, records))

    def end(self, run, ending):
        attempt = self.attempt(run)
        record_ending(self.store, attempt.id, self.sizes.after_a_fault(attempt, ending), time.time())
        return attempt

    def resize(self, run):
        """Returns the size that the run takes."""
        self.cycle()
        self.store.attempts.yield_to_resize(self.attempt(run).id)
        self.store.attempts.start_resized(self.end(run, Ending(Outcome.YIELDED)), "worker")
        self.cycle()
        return len(self.attempt(run).slots)

    def grown(self, *changes):
        run = self.start(*changes)
        self.train(run, 1.0)
        assert self.resize(run) == 2
        return run


@pytest.fixture
def lab(api, store, values, monkeypatch):
    monkeypatch.setattr(sizes, "MEASURING_SECONDS", 0)
    return Lab(api, store, values)


def test_a_slower_size_is_left_and_the_next_run_of_its_shape_does_not_try_it(lab):
    run = lab.grown()
    lab.train(run, 0.5)
    assert lab.resize(run) == 4
    lab.train(run, 0.6)
    assert lab.resize(run) == 2
    lab.train(run, 0.5)
    assert lab.store.attempts.sizes(run) == [
        SizeSpan(*span) for span in ((1, 1, 30), (2, 31, 60), (4, 61, 90), (2, 91, 120))
    ]
    lab.end(run, Ending(Outcome.FINISHED))
    following = lab.grown("train.seed=1")
    lab.train(following, 0.5)
    assert lab.cycle().size_reasons == {following: "more would gain too little"}


@pytest.mark.parametrize(
    ("ending", "is_the_machines"),
    [
        (Ending(Outcome.LOST, "it hung", has_hung=True), True),
        (Ending(Outcome.LOST, "NCCL error"), True),
        (Ending(Outcome.OUT_OF_MEMORY, "CUDA out of memory"), False),
        (Ending(Outcome.FAILED, "unused parameters", is_step_fault=True), False),
    ],
)
def test_a_gang_that_fails_costs_nothing_and_is_remembered_until_its_machine_is_tried_again(
    lab, ending, is_the_machines
):
    run = lab.grown()
    before = lab.store.runs.size(run)
    lab.end(run, ending)
    lab.cycle()
    assert (len(lab.attempt(run).slots), lab.attempt(run).failures) == (1, 0)
    assert lab.store.runs.size(run) == before
    other_shape = lab.start("model.layers=3")
    lab.train(run, 1.0)
    lab.train(other_shape, 1.0)
    reasons = lab.cycle().size_reasons
    assert reasons[run] == "a gang of 2 failed here"
    assert (reasons[other_shape] == reasons[run]) == is_the_machines
    lab.api.post("/drain", json={"node": "box", "drained": False})
    assert lab.cycle().size_reasons[run] == "it is growing to 2"


def test_a_gang_that_does_not_form_leaves_the_attempt_alone(lab):
    run = lab.start()
    lab.train(run, 1.0)
    lab.cycle()
    growing = lab.attempt(run)
    assert not growing.is_yielding
    lab.sizes.after_a_failed_start(growing, growing.next_slots, Ending(Outcome.LOST, "no NCCL"))
    assert lab.cycle().size_reasons == {run: "a gang of 2 failed here"}
    assert (lab.attempt(run).id, lab.attempt(run).next_slots) == (growing.id, None)


def test_a_divergence_and_the_death_of_a_sound_gang_are_not_blamed_on_its_size(lab):
    run = lab.grown()
    lab.train(run, 0.5)
    for ending in (Ending(Outcome.FAILED, f"{DIVERGED}: NaN"), Ending(Outcome.LOST, "it was killed")):
        assert lab.sizes.after_a_fault(lab.attempt(run), ending) == ending


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("resources.gpu=0", "on the CPU"),
        ("resources.gpu=auto", "it uses only 6% of a GPU"),
        ("train.deterministic=true", "with train.deterministic"),
        ("train.time=1h", "with train.time"),
        ("train.batch_size=1", "its batch allow no more"),
    ],
)
def test_a_run_that_cannot_grow_says_why(lab, change, reason):
    run = lab.start(change)
    lab.train(run, 1.0)
    assert not lab.cycle().resizes
    assert reason in lab.api.get(f"/runs/{run}").json()["workers_reason"]


def test_a_gang_goes_without_the_graph_and_the_run_keeps_it(lab):
    run = lab.grown("train.cuda_graph=true")
    launch = kind_of(lab.store, run).launch(lab.store, run, lab.attempt(run).slots)
    assert (launch.spec["resources"]["workers"], launch.spec["train"]["cuda_graph"]) == (2, False)
    fast_paths.note_plan(lab.store, run, plan_of(spec_of(lab.store, run)).without("cuda_graph"), PathChoice())
    assert spec_of(lab.store, run).train.cuda_graph is True


def test_its_owner_is_charged_for_what_it_borrows_and_a_resize_does_not_renew_its_protection(lab):
    run = lab.grown()
    now = time.time()
    (before,), (after,) = (current_accounts(lab.store, at).values() for at in (now, now + 100))
    assert after.gpu_seconds - before.gpu_seconds == pytest.approx(200)
    (running,) = snapshot_of(lab.store, [], NODES, frozenset(), now).running
    assert running.started_at == lab.store.views.detail(run).history[0].started_at


def test_a_preemption_outranks_a_resize_and_the_run_waits_with_its_length_at_its_least_size(lab):
    run = lab.grown()
    lab.train(run, 0.5)
    lab.cycle()
    lab.store.attempts.yield_to_resize(lab.attempt(run).id)
    growing = lab.attempt(run)
    lab.store.attempts.ask_to_yield(run, YieldCause.PREEMPT, "for another")
    lab.end(run, Ending(Outcome.YIELDED))
    assert lab.store.attempts.start_resized(growing, "worker") is None
    (waiting,) = snapshot_of(lab.store, lab.store.queue.waiting(), NODES, frozenset(), time.time()).waiting
    assert waiting.seconds == pytest.approx(10**6, rel=1e-3)


def test_the_provenance_leaves_out_the_steps_that_a_fault_lost(lab):
    run = lab.grown()
    lab.train(run, 0.5)
    lab.end(run, Ending(Outcome.INTERRUPTED))
    lab.cycle()
    lab.train(run, 1.0, first=30, steps=5)
    assert lab.store.attempts.sizes(run) == [SizeSpan(1, 1, 35)]
