"""Sweeps and forks."""

import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from raytrain.client.base import Base, SpecSource, loaded_spec
from raytrain.client.origins import git_state, origin_of
from raytrain.errors import BadInput, NotFound
from raytrain.types.provenance import Change, Code, Diff, Provenance
from raytrain.types.runs import Checkpoints, RunDetail
from raytrain.types.sweeps import Sweep, SweepCost, SweepSummary
from raytrain.utils.backoff import pauses

if TYPE_CHECKING:
    from raytrain.client.uploads import Progress
    from raytrain.spec import SpecFile

POLL_SECONDS = 0.5


class ExperimentMethods(Base):
    def sweep(
        self,
        spec: SpecSource,
        vary: Mapping[str, Any] | Sequence[str] = (),
        *,
        seeds: int = 1,
        budget: int | None = None,
        halving: bool = False,
        search_seed: int = 0,
        metric: str | None = None,
        owner: str | None = None,
        approve: Callable[[SweepCost], bool] = lambda _: True,
        progress: "Progress" = lambda *_: None,
    ) -> Sweep | None:
        """`vary` has a list, a range such as "log:1e-4:1e-2" or one value for each key.

        `approve` is given the cost once every member is checked. Nothing is queued unless it returns True.
        """
        name, members = members_of(self._with_tables(spec), vary, seeds, budget, search_seed)
        sent: dict[Any, str] = {}
        body = {
            "name": name,
            "owner": owner or self.own_name(),
            "halving": halving,
            "origin": origin_of(members[0][1], varied=True),
            **({"metric": metric} if metric else {}),
            "members": [
                {
                    "overrides": point,
                    "spec": self._reachable(loaded, progress, sent),
                    "written": loaded.written,
                }
                for point, loaded in members
            ],
        }
        with members[0][1].origins.tracing():
            if not approve(self._call(SweepCost, "POST", "/sweeps/plan", body)):
                return None
            return self._call(Sweep, "POST", "/sweeps", body, {"Idempotency-Key": secrets.token_hex(16)})

    def sweeps(self, limit: int = 100) -> list[SweepSummary]:
        """Newest first."""
        return self._call(list[SweepSummary], "GET", "/sweeps", limit=limit)

    def show_sweep(self, sweep: str) -> Sweep:
        return self._call(Sweep, "GET", "/sweeps:find", sweep=sweep)

    def find_sweep(self, sweep: str) -> Sweep | None:
        """None if it names a run, or nothing."""
        try:
            return self.show_sweep(sweep)
        except NotFound:
            return None

    def watch_sweep(self, sweep: str) -> Iterator[Sweep]:
        """The sweep, again and again, until all of its members are over."""
        for pause in pauses(POLL_SECONDS):
            began = time.monotonic()
            yield (current := self.show_sweep(sweep))
            if current.state.is_final:
                return
            time.sleep(max(pause, 4 * (time.monotonic() - began)))
            sweep = current.id

    def wait_for_sweep(self, sweep: str) -> Sweep:
        *_, ended = filter(lambda each: each.state.is_final, self.watch_sweep(sweep))
        return ended

    def fork(
        self,
        run: str,
        overrides: Sequence[str] = (),
        *,
        at: int | Literal["best"] | None = None,
        owner: str | None = None,
        progress: "Progress" = lambda *_: None,
    ) -> RunDetail:
        """A new run that goes on from a checkpoint, by default the newest, with those changes to the spec."""
        parent = self.show(run)
        written = self._call(dict[str, Any], "GET", f"/runs/{parent.id}/spec")
        if at is None:
            if not (steps := self._call(Checkpoints, "GET", f"/runs/{parent.id}/checkpoints").steps):
                raise BadInput(f"run {parent.id} has no checkpoint yet")
            at = steps[-1]
        written |= {"name": f"{parent.name[:190]}-fork", "publish": None, "note": None}
        written["checkpoint"]["from"] = f"run:{parent.id}@{at}"
        loaded = loaded_spec(written, overrides)
        if loaded.spec.schedule.min_lr == written["schedule"]["min_lr"] and written["optimizer"]["lr"]:
            loaded.spec.schedule.min_lr *= loaded.spec.optimizer.lr / written["optimizer"]["lr"]
        headers = {"Idempotency-Key": secrets.token_hex(16)}
        loaded.origins.file = ""
        with loaded.origins.tracing():
            return self._call(RunDetail, "POST", "/runs", self._submission(loaded, owner, progress), headers)

    def changes(self, run: str) -> list[Change]:
        """How its data, the git commit here and the service's libraries differ from those that it had."""
        found = self._call(list[Change], "GET", self._path(run, "changes"))
        then, (commit, is_dirty) = self.provenance(run), git_state(Path.cwd())
        if then.commit and commit and (then.is_dirty or is_dirty or commit != then.commit):
            sides = (
                f"{each[:12]}{' with changes' * bool(dirty)}"
                for each, dirty in ((then.commit, then.is_dirty), (commit, is_dirty))
            )
            found.append(
                Change("code", "it was submitted at the commit {}, and this folder is at {}".format(*sides))
            )
        return found

    def provenance(self, run: str) -> Provenance:
        return self._call(Provenance, "GET", self._path(run, "provenance"))

    def diff(self, a: str, b: str) -> Diff:
        """How two runs' specs, data, libraries and code differ. A sweep stands for its first member."""
        return self._call(Diff, "GET", "/diff", a=a, b=b)

    def code(self, run: str) -> Code:
        """The names of its code's files, with a command's commit and uncommitted diff."""
        return self._call(Code, "GET", self._path(run, "code"))

    def fetch_code(self, run: str, folder: str | os.PathLike[str]) -> list[Path]:
        """Writes those files, however the run ended. It overwrites no file that differs."""
        from raytrain.client.command_output import unpack_tree

        if Path(folder).exists() and not Path(folder).is_dir():
            raise BadInput(f"{folder} is a file, not a folder")
        run_id = self.show(run).id
        count = len(self.code(run_id).files)
        with self._connection.open("GET", f"/runs/{run_id}/code/tar") as response:
            return unpack_tree(response, Path(folder).resolve(), count)

    def rerun(
        self,
        run: str,
        overrides: Sequence[str] = (),
        *,
        allow_changed_data: bool = False,
        owner: str | None = None,
        progress: "Progress" = lambda *_: None,
        tell: Callable[[Change], None] = lambda _: None,
    ) -> RunDetail:
        """Submits it again, with its own code as it was. `tell` first hears each change."""
        earlier, changes = self.show(run), self.changes(run)
        for change in changes:
            tell(change)
        if not allow_changed_data and (data := [each.message for each in changes if each.kind == "data"]):
            raise BadInput(
                f"the data of run {earlier.id} is not as it was: {data[0]}. --allow-changed-data goes on"
            )
        loaded = loaded_spec(self._call(dict[str, Any], "GET", f"/runs/{earlier.id}/recipe"), overrides)
        loaded.origins.file = ""
        with loaded.origins.tracing():
            body = self._submission(loaded, owner, progress)
            body["origin"]["rerun_of"] = earlier.id
            return self._call(RunDetail, "POST", "/runs", body, {"Idempotency-Key": secrets.token_hex(16)})


def members_of(
    spec: SpecSource,
    vary: Mapping[str, Any] | Sequence[str],
    seeds: int,
    budget: int | None,
    search_seed: int,
) -> tuple[str, list[tuple[dict[str, Any], "SpecFile"]]]:
    """The sweep's name, and each member with what tells it from the others. It needs no service."""
    from raytrain.experiments.members import make_member, variations

    load = partial(loaded_spec, spec)
    members = []
    name = ""
    for point, overrides, offset in variations(load, vary, seeds, budget, search_seed):
        loaded = load(overrides)
        name = loaded.spec.name
        members.append((make_member(loaded.spec, point, offset, seeds), loaded))
    return name, members
