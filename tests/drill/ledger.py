"""The runs that the users submit, and what each must come to."""

import time
from dataclasses import dataclass

from raytrain import RaytrainError, ServiceUnreachable

CHECKPOINT_STEPS = 40
_COMMON = (
    "resources.gpu=0",
    "train.eval_every=100",
    f"checkpoint.every={CHECKPOINT_STEPS}",
    "model.config.attention_dropout=0.1",
)
RECIPES = {
    "adamw": ("train.steps=300", "optimizer.name=adamw"),
    "muon": ("train.steps=200", "optimizer.name=muon", "train.seed=1"),
    "bpe": ("train.steps=240", "data.tokenizer={train: 300}", "train.micro_batch_size=2"),
    "gang": ("train.steps=200", "resources.workers=2"),
}
PATIENCE_SECONDS = 120


def patiently(request):
    """As a user would: again, while the service is away or its disk is full."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while True:
        try:
            return request()
        except RaytrainError as error:
            is_passing = isinstance(error, ServiceUnreachable) or "the service's disk is" in str(error)
            if not is_passing or time.monotonic() > deadline:
                raise
            time.sleep(0.5)


@dataclass
class Entry:
    recipe: str
    user: str
    state: str = "succeeded"
    stopped_from: int = 0  # the step that was shown when it was asked to stop


class Ledger:
    def __init__(self, site):
        self._site, self.entries, self.references = site, {}, {}

    def submit(self, name, recipe, user, priority="normal"):
        changes = (*_COMMON, *RECIPES[recipe], f"name={name}", f"priority={priority}")
        member, spec = self._site.members[user], self._site.service.spec
        run = patiently(lambda: member.submit(spec, changes, request_key=name)).id
        self.entries[run] = Entry(recipe, user)
        return run

    def train_references(self):
        runs = {recipe: self.submit(f"reference-{recipe}", recipe, "a") for recipe in RECIPES}
        self.references = {recipe: self._site.service.result(run) for recipe, run in runs.items()}
        assert all(self._site.admin.show(run).attempts == 1 for run in runs.values()), (
            "a reference was disturbed"
        )

    def owner_of(self, run):
        return self._site.members[run.owner]

    def unfinished(self):
        return patiently(lambda: self._site.admin.runs(["preparing", "queued", "running", "paused"]))
