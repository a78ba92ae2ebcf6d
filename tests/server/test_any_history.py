"""Any mix of training, forks, `gc`, `rm`, archiving, a second home and damage loses no model.

The homes, the stores, the API and the archive are real. A worker is played by `_train`, whose weights are
a hash of those that it was given, so a run that starts from the wrong ones ends on the wrong ones.

A seed draws each history. Hypothesis would turn most actions off in each of its few histories, and choose the
oldest run, so that planted faults survive it.
"""

import hashlib
import random
import shutil
from dataclasses import dataclass

from fastapi.testclient import TestClient

from raytrain.archive.lease import ArchiveInUse
from raytrain.archive.restoring import connect
from raytrain.archive.sending import Sender
from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.control.assignments import Ending
from raytrain.control.models import checkpointing
from raytrain.control.models.weights import Weights
from raytrain.control.runs.endings import end_attempt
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

ACTIONS_A_HISTORY = 120
STEPS_A_CHECKPOINT = 10
STEPS_A_RUN = 30
WEIGHTS = "model.safetensors"
MODEL_FILES = (WEIGHTS, "config.json", "generation_config.json", "manifest.json")


def trained(weights, name):
    return hashlib.sha256(f"{weights} {name}".encode()).hexdigest()


def remove_its_folder(path):
    shutil.rmtree(path.parent)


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

    @property
    def last_weights(self):
        weights = self.first_weights
        for _ in range(self.first_step, self.last_step, STEPS_A_CHECKPOINT):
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


class History:
    def __init__(self, folder, seed):
        self.random = random.Random(seed)
        self.folder = folder
        self.archive = folder / "archive"
        self.values = tiny_values(write_corpus(folder / "corpus.txt", 10))
        self.site = Site(folder / "first")
        self.idle_site = Site(folder / "second")
        self.plans = {}
        self.models = {}  # Of each run that must stay exportable: the content of the files that this takes.
        self.archived = set()  # Those of them that the archive alone must be able to give back.
        connect(self.site.home, str(self.archive))

    def act(self):
        weights = {
            self.submit: 1,
            self.start_from_a_run: 3,
            self.train: 7,
            self.send_to_the_archive: 4,
            self.collect_garbage: 4,
            self.remove: 1,
            self.tag: 1,
            self.change_homes: 2,
            self.damage_one_copy: 5,
            self.export_a_model: 1,
        }
        (action,) = self.random.choices(list(weights), list(weights.values()))
        print(action.__name__, "in", self.site.home.root.name)
        action()
        for run in self.models:
            assert self._holders(run), f"{self.plans[run].name} has lost its last sound copy"

    def _choose(self, runs):
        """Mostly one of the newest, so that several things happen to one run."""
        newest_first = [run for run in reversed(self.plans) if run in runs]
        if not newest_first:
            return None
        run = newest_first[int(self.random.expovariate(1)) % len(newest_first)]
        print("   ", self.plans[run].name, run)
        return run

    def submit(self):
        self._submit({}, 0, "random")

    def start_from_a_run(self):
        parent = self._choose(self.site.runs("succeeded"))
        if not parent:
            self.submit()
            return
        plan = self.plans[parent]
        if self.random.random() < 0.5:
            self._submit({"checkpoint": {"from": parent}}, plan.last_step, plan.last_weights)
        else:
            self._submit({"model": {"from": parent}}, 0, plan.last_weights)

    def _submit(self, more, first_step, first_weights):
        plan = Plan(f"run-{len(self.plans)}", first_step, first_weights)
        train = self.values["train"] | {"steps": plan.last_step}
        answer = self.site.api.post("/runs", json={"spec": self.values | more | {"train": train}})
        assert answer.status_code in (201, 400, 409), answer.text
        if answer.status_code == 201:
            self.plans[answer.json()["id"]] = plan

    def train(self):
        home = self.site.home
        store = self.site.store
        run = self._choose(self.site.runs("preparing", "paused", "failed"))
        if not run:
            return
        action = {"paused": "resume", "failed": "retry"}.get(store.runs.state(run))
        if action:
            assert self.site.api.post(f"/runs/{run}/{action}").status_code == 200
        attempt = start(home, store, run)
        try:
            ending = self._train(attempt, checkpoints=self.random.randint(1, 4))
        except RaytrainError as error:
            ending = Ending(Outcome.FAILED, str(error))
        end_attempt(home, store, attempt, ending, 0)
        if store.runs.state(run) == "succeeded":
            checkpoint = self._checkpoint(run, self.plans[run].last_step)
            paths = [*(checkpoint / name for name in MODEL_FILES), *home.tokenizers.glob("*/*")]
            self.models[run] = {path.relative_to(home.root): path.read_bytes() for path in paths}

    def _train(self, attempt, checkpoints):
        home = self.site.home
        store = self.site.store
        plan = self.plans[attempt.run]
        step = checkpointing.resume_step(home, store, attempt)
        base = kept_as(store.runs.spec(attempt.run)["model"].get("from"))
        if step is not None:
            weights = (self._checkpoint(attempt.run, step) / WEIGHTS).read_text()
        elif base:
            weights = (Weights(home, store).base_model(attempt.run, base) / WEIGHTS).read_text()
        else:
            weights = "random"
        step = step or 0
        store.attempts.begin(attempt, step)
        for _ in range(checkpoints):
            if step < plan.last_step:
                step += STEPS_A_CHECKPOINT
                weights = trained(weights, plan.name)
                save(home, store, attempt, step, weights=weights)
        if step == plan.last_step:
            assert weights == plan.last_weights, f"{plan.name} succeeded from other weights than it names"
            return Ending(Outcome.FINISHED)
        store.runs.transition(attempt.run, Trigger.PAUSE, "paused on request")
        return Ending(Outcome.YIELDED)

    def _checkpoint(self, run, step):
        return CheckpointFolder(self.site.home.checkpoints(run)).path(step)

    def send_to_the_archive(self):
        archiving = self.site.store.archiving
        due = [run for run in self.site.runs("succeeded") if run in self.models and archiving.is_pending(run)]
        Sender(self.site.home, self.site.store, str(self.archive)).send_all_that_is_due()
        assert archiving.state().trouble is None
        for run in due:
            if all(self._is_sound_in_the_archive(self.site, run, path) for path in self.models[run]):
                self.archived.add(run)

    def collect_garbage(self):
        site = self.idle_site if self.random.random() < 0.2 else self.site
        assert site.api.post("/gc", json={"keep_days": 0}).status_code == 200

    def remove(self):
        run = self._choose(self.site.runs("succeeded", "failed"))
        if run:
            assert self.site.api.delete(f"/runs/{run}").status_code == 200
            self.models.pop(run, None)
            self.archived.discard(run)

    def tag(self):
        run = self._choose(self.site.runs())
        if run:
            answer = self.site.api.patch(f"/runs/{run}", json={"add_tags": [f"t{self.random.randrange(99)}"]})
            assert answer.status_code == 200

    def change_homes(self):
        is_killed = self.random.random() < 0.2
        if not is_killed:
            self.send_to_the_archive()
        try:
            connect(self.idle_site.home, str(self.archive))
        except ArchiveInUse:
            print("    refused")
            connect(self.site.home, str(self.archive))
        else:
            self.site, self.idle_site = self.idle_site, self.site
        assert self.archived <= set(self.site.runs("succeeded"))

    def damage_one_copy(self):
        (root,) = self.random.choices(
            [self.site.home.root, self.idle_site.home.root, self.archive], [4, 1, 3]
        )
        run = self._choose(self.plans)
        if not run:
            return
        paths = [path for path in self._targets(root, run) if path.stat().st_size]
        if not paths:
            return
        path = self.random.choice(sorted(paths))
        harm = self.random.choice([*HARMS, remove_its_folder])
        print("   ", harm.__name__, path.relative_to(self.folder))
        harm(path)
        self.models = {each: files for each, files in self.models.items() if self._holders(each)}
        if root == self.archive:
            self.archived = set() if "tokenizers" in path.parts else self.archived - {run}
        self.archived &= self.models.keys()

    def _targets(self, root, run):
        """Mostly the weights that the run would be loaded from, and otherwise any file that it needs."""
        folder = root / "runs" / run
        base = None
        if self.site.store.runs.exists(run):
            base = kept_as(self.site.store.runs.spec(run)["model"].get("from"))
        base_files = list(root.glob(f"models/{base}/*"))
        checkpoint_files = sorted(folder.glob("checkpoints/*/*"), key=lambda path: int(path.parent.name[5:]))
        draw = self.random.random()
        if draw < 0.6:
            return [path for path in base_files + checkpoint_files if path.name == WEIGHTS][-1:]
        if draw < 0.97:
            return [*base_files, *checkpoint_files, *folder.glob("*.*")]
        return list(root.glob("tokenizers/*/*"))

    def _is_sound_in_the_archive(self, site, run, path):
        is_known = site.store.archiving.file(str(path)) is not None
        return is_known and content_of(self.archive / path) == self.models[run][path]

    def _holders(self, run):
        """The homes that know the finished run, and have each of its files sound, here or in the archive."""
        return [
            site
            for site in (self.site, self.idle_site)
            if site.store.runs.exists(run)
            and site.store.runs.state(run) == "succeeded"
            and all(
                content_of(site.home.root / path) == content or self._is_sound_in_the_archive(site, run, path)
                for path, content in self.models[run].items()
            )
        ]

    def export_a_model(self):
        run = self._choose(self.site.runs("succeeded"))
        if run:
            self._export(self.site, run, must_succeed=run in self.models and self.site in self._holders(run))

    def _export(self, site, run, must_succeed):
        if must_succeed or site.api.get(f"/runs/{run}/model").status_code not in (400, 409):
            assert model_of(site.api, run)[WEIGHTS].decode() == self.plans[run].last_weights

    def export_every_model(self):
        for site in (self.site, self.idle_site):
            for run in site.runs("succeeded"):
                self._export(site, run, must_succeed=run in self.models and site in self._holders(run))

    def lose_both_homes(self):
        empty = Site(self.folder / "third")
        connect(empty.home, str(self.archive))
        for run in self.archived:
            self._export(empty, run, must_succeed=True)


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--histories")))


def test_no_history_loses_a_model_or_trains_from_other_weights(tmp_path, seed):
    history = History(tmp_path, seed)
    for _ in range(ACTIONS_A_HISTORY):
        history.act()
    history.export_every_model()
    history.lose_both_homes()
