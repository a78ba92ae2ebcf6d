"""Any mix of training, forks, `gc`, `rm`, archiving, a second home and damage loses no model.

The homes, the stores, the API and the archive are real. A worker is played by `_train`, whose weights are
a hash of those that it was given, so a run that starts from the wrong ones ends on the wrong ones.
"""

import hashlib
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from fastapi.testclient import TestClient
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from raytrain.archive.lease import ArchiveInUse
from raytrain.archive.restoring import connect
from raytrain.archive.sending import Sender
from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.control import checkpointing
from raytrain.control.assignments import Ending
from raytrain.control.endings import end_attempt
from raytrain.control.weights import Weights
from raytrain.data.base_models import kept_as
from raytrain.errors import RaytrainError
from raytrain.home import Home
from raytrain.server.app import create_app
from raytrain.store import Store
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome
from raytrain.types.status import ClusterView, MachineType
from tests.support.homes import HARMS, model_of, save, start
from tests.support.samples import tiny_values, write_corpus

NUMBERS = st.integers(0, 999)
STEPS_A_CHECKPOINT, STEPS_A_RUN = 10, 30
MODEL_FILES = ("model.safetensors", "config.json", "generation_config.json", "manifest.json")


def trained(weights, name):
    return hashlib.sha256(f"{weights} {name}".encode()).hexdigest()


def pick(items, number):
    return sorted(items)[number % len(items)]


def content_of(path):
    return path.read_bytes() if path.exists() else None


@dataclass
class Plan:
    """What a run must come to, whatever happens to it."""

    name: str
    first_step: int
    first_weights: str

    @property
    def last_step(self):
        return self.first_step + STEPS_A_RUN

    def weights_at(self, step):
        weights = self.first_weights
        for _ in range(self.first_step, step, STEPS_A_CHECKPOINT):
            weights = trained(weights, self.name)
        return weights


class Site:
    """A home, with the API that the command serves to itself while no service runs."""

    def __init__(self, root):
        self.home = Home(root)
        self.home.create()
        self.store = Store(self.home.store_file)
        self.store.cluster.set_view(ClusterView(machine_types=[MachineType(4, 0, None, None, 1)]))
        self.store.cluster.set_stopping(True)  # so that no entry waits for its turn
        headers = {"Authorization": f"Bearer {self.home.token}"}
        self.api = TestClient(create_app(self.home), "http://test/api/v1", headers=headers)

    def runs(self, *states):
        return [run.id for run in self.store.views.search(states)]


class AnyHistory(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.folder = Path(tempfile.mkdtemp())
        self.archive = self.folder / "archive"
        self.values = tiny_values(write_corpus(self.folder / "corpus.txt", 10))
        self.sites = [Site(self.folder / "first"), Site(self.folder / "second")]
        self.site = self.sites[0]
        self.plans = {}
        self.models = {}  # Of each run that must stay exportable: the content of the files that this takes.
        connect(self.site.home, str(self.archive))

    def by_age(self, runs, number):
        """Ids are random, so a choice that went by them could not be repeated."""
        return [run for run in self.plans if run in runs][number % len(runs)]

    @initialize()
    def begin_with_a_model(self):
        self.submit()
        self.train(0, checkpoints=3)

    @rule()
    def submit(self):
        self._submit({}, 0, "random")

    @precondition(lambda self: self.site.runs("succeeded"))
    @rule(number=NUMBERS, is_fork=st.booleans())
    def start_from_a_run(self, number, is_fork):
        parent = self.by_age(self.site.runs("succeeded"), number)
        plan = self.plans[parent]
        weights = plan.weights_at(plan.last_step)
        if is_fork:
            self._submit({"checkpoint": {"from": parent}}, plan.last_step, weights)
        else:
            self._submit({"model": {"from": parent}}, 0, weights)

    def _submit(self, more, first_step, first_weights):
        plan = Plan(f"run-{len(self.plans)}", first_step, first_weights)
        train = self.values["train"] | {"steps": plan.last_step}
        answer = self.site.api.post("/runs", json={"spec": self.values | more | {"train": train}})
        assert answer.status_code in (201, 400, 409), answer.text
        if answer.status_code == 201:
            self.plans[answer.json()["id"]] = plan

    @precondition(lambda self: self.site.runs("preparing", "paused", "failed"))
    @rule(number=NUMBERS, checkpoints=st.integers(1, 4))
    def train(self, number, checkpoints):
        home, store = self.site.home, self.site.store
        run = self.by_age(self.site.runs("preparing", "paused", "failed"), number)
        action = {"paused": "resume", "failed": "retry"}.get(store.runs.state(run))
        if action:
            assert self.site.api.post(f"/runs/{run}/{action}").status_code == 200
        attempt = start(home, store, run)
        try:
            ending = self._train(attempt, checkpoints)
        except RaytrainError as error:
            ending = Ending(Outcome.FAILED, str(error))
        end_attempt(home, store, attempt, ending, 0)
        if store.runs.state(run) == "succeeded":
            self._note_model(run)

    def _train(self, attempt, checkpoints):
        home, store, plan = self.site.home, self.site.store, self.plans[attempt.run]
        step = checkpointing.resume_step(home, store, attempt)
        base = kept_as(store.runs.spec(attempt.run)["model"].get("from"))
        if step is not None:
            weights = (
                CheckpointFolder(home.checkpoints(attempt.run)).path(step) / MODEL_FILES[0]
            ).read_text()
        elif base:
            weights = (Weights(home, store).base_model(attempt.run, base) / MODEL_FILES[0]).read_text()
        else:
            weights = "random"
        store.attempts.begin(attempt, step := step or 0)
        for _ in range(checkpoints):
            if step < plan.last_step:
                step += STEPS_A_CHECKPOINT
                weights = trained(weights, plan.name)
                save(home, store, attempt, step, weights=weights)
        if step == plan.last_step:
            assert weights == plan.weights_at(step), "it succeeded from other weights than it names"
            return Ending(Outcome.FINISHED)
        store.runs.transition(attempt.run, Trigger.PAUSE, "paused on request")
        return Ending(Outcome.YIELDED)

    def _note_model(self, run):
        home = self.site.home
        checkpoint = CheckpointFolder(home.checkpoints(run)).path(self.plans[run].last_step)
        paths = [*(checkpoint / name for name in MODEL_FILES), *home.tokenizers.glob("*/*")]
        self.models[run] = {path.relative_to(home.root): path.read_bytes() for path in paths}

    @rule()
    def send_to_the_archive(self):
        Sender(self.site.home, self.site.store, str(self.archive)).send_all_that_is_due()
        assert self.site.store.archiving.state().trouble is None

    @rule(is_of_the_idle_home=st.booleans(), is_archived_first=st.booleans())
    def collect_garbage(self, is_of_the_idle_home, is_archived_first):
        if is_archived_first:
            self.send_to_the_archive()
        site = self._idle_site() if is_of_the_idle_home else self.site
        assert site.api.post("/gc", json={"keep_days": 0}).status_code == 200

    @precondition(lambda self: self.site.runs("succeeded", "failed"))
    @rule(number=NUMBERS)
    def remove(self, number):
        run = self.by_age(self.site.runs("succeeded", "failed"), number)
        assert self.site.api.delete(f"/runs/{run}").status_code == 200
        self.models.pop(run, None)

    @precondition(lambda self: self.site.runs())
    @rule(number=NUMBERS)
    def tag(self, number):
        self.site.api.patch(
            f"/runs/{self.by_age(self.site.runs(), number)}", json={"add_tags": [str(number)]}
        )

    def _idle_site(self):
        return next(site for site in self.sites if site is not self.site)

    @rule(is_killed=st.booleans())
    def change_homes(self, is_killed):
        if not is_killed:
            self.send_to_the_archive()
        try:
            connect(self._idle_site().home, str(self.archive))
            self.site = self._idle_site()
        except ArchiveInUse:
            connect(self.site.home, str(self.archive))

    @rule(
        place=st.sampled_from(["first", "second", "archive"]),
        is_of_a_run=st.sampled_from([True, True, True, False]),
        numbers=st.tuples(NUMBERS, NUMBERS),
        harm=st.sampled_from([*HARMS, lambda path: shutil.rmtree(path.parent)]),
    )
    def damage_one_copy(self, place, is_of_a_run, numbers, harm):
        root = self.folder / place
        if is_of_a_run:
            folder = root / "runs" / self.by_age(self.plans, numbers[0])
            paths = [
                *folder.glob("checkpoints/*/*"),
                *folder.glob("*.*"),
                *root.glob(f"models/*{folder.name}*/*"),
            ]
        else:
            paths = list(root.glob("tokenizers/*/*"))
        paths = [path for path in paths if path.stat().st_size]
        if paths:
            harm(pick(paths, numbers[1]))
        self.models = {run: files for run, files in self.models.items() if self._holders(run)}

    def _holders(self, run):
        """The homes that know the finished run, and have each of its files sound, here or in the archive."""
        return [
            site
            for site in self.sites
            if run in site.runs("succeeded")
            and all(
                content_of(site.home.root / path) == content
                or (site.store.archiving.file(str(path)) and content_of(self.archive / path) == content)
                for path, content in self.models[run].items()
            )
        ]

    @invariant()
    def every_model_has_a_sound_copy(self):
        for run in self.models:
            assert self._holders(run), f"{self.plans[run].name} has lost its last sound copy"

    @rule()
    def export_every_model(self):
        for run in self.models:
            plan = self.plans[run]
            for site in self._holders(run):
                assert model_of(site.api, run)[MODEL_FILES[0]].decode() == plan.weights_at(plan.last_step)
        for run in set(self.site.runs("succeeded")) - self.models.keys():
            answer = self.site.api.get(f"/runs/{run}/model")
            plan = self.plans[run]
            assert (
                answer.status_code in (400, 409) or plan.weights_at(plan.last_step).encode() in answer.content
            )

    def teardown(self):
        try:
            self.export_every_model()
        finally:
            shutil.rmtree(self.folder)


def test_no_history_loses_a_model_or_trains_from_other_weights(request):
    options = settings(max_examples=request.config.getoption("--histories"), stateful_step_count=40)
    run_state_machine_as_test(AnyHistory, settings=options)
