"""Sweeps over a spec, and how two runs and their code differ."""

import logging
import os
import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from raytrain.client.base import SpecSource, loaded_spec
from raytrain.client.origins import origin_of
from raytrain.client.pipelines import PipelineMethods
from raytrain.errors import BadInput, NotFound
from raytrain.types.provenance import Code, Diff
from raytrain.types.sweeps import Sweep, SweepCost, SweepSummary
from raytrain.utils.backoff import pauses
from raytrain.utils.start_times import StartTime, start_time

if TYPE_CHECKING:
    from raytrain.client.uploads import Progress
    from raytrain.experiments.pipelines import LoadedStage, PipelineSource
    from raytrain.spec import SpecFile

log = logging.getLogger(__name__)

POLL_SECONDS = 0.5


class Members(NamedTuple):
    name: str  # of the sweep
    members: list[tuple[dict[str, Any], "SpecFile"]]  # each with what tells it from the others
    earlier: list["LoadedStage"]  # the stages that they share
    left_out: list[str]  # the file's other stages


class ExperimentMethods(PipelineMethods):
    def sweep(
        self,
        spec: "SpecSource | PipelineSource",
        vary: Mapping[str, Any] | Sequence[str] = (),
        *,
        seeds: int = 1,
        budget: int | None = None,
        halving: bool = False,
        search_seed: int = 0,
        metric: str | None = None,
        owner: str | None = None,
        at: StartTime | None = None,
        approve: Callable[[SweepCost], bool] = lambda _: True,
        progress: "Progress" = lambda *_: None,
    ) -> Sweep | None:
        """`vary` has a list, a range such as "log:1e-4:1e-2" or one value for each key.

        `approve` is given the cost once every member is checked. Nothing is queued unless it returns True.
        In a file with several stages, the keys are those of one, whose members share the stages before it.
        """
        from raytrain.experiments.pipelines import tracing

        start_at = start_time(at)
        given: Any = spec
        given = self._stages_with_tables(given) if isinstance(given, list) else self._with_tables(given)
        planned = members_of(given, vary, seeds, budget, search_seed)
        if planned.left_out:
            names = ", ".join(planned.left_out)
            log.warning("note: the sweep does not need these stages, so it leaves them out: %s", names)
        _, first = planned.members[0]
        earlier = planned.earlier
        sent: dict[Any, str] = {}
        body = {
            "name": planned.name,
            "owner": owner or self.own_name(),
            "halving": halving,
            "origin": origin_of(first, varied=True),
            **({"metric": metric} if metric else {}),
            **({"stages": self._reachable_stages(earlier, progress, sent)} if earlier else {}),
            **({"at": start_at} if start_at else {}),
            "members": [
                {
                    "overrides": point,
                    "spec": self._reachable(loaded, progress, sent),
                    "written": loaded.written,
                }
                for point, loaded in planned.members
            ],
        }
        with first.origins.tracing(), tracing(earlier):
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
            current = self.show_sweep(sweep)
            yield current
            if current.state.is_final:
                return
            time.sleep(max(pause, 4 * (time.monotonic() - began)))
            sweep = current.id

    def wait_for_sweep(self, sweep: str) -> Sweep:
        *_, ended = filter(lambda each: each.state.is_final, self.watch_sweep(sweep))
        return ended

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


def members_of(
    spec: Any,
    vary: Mapping[str, Any] | Sequence[str],
    seeds: int,
    budget: int | None,
    search_seed: int,
) -> Members:
    """It needs no service."""
    from raytrain.experiments.members import make_member, variations
    from raytrain.experiments.pipelines import SweptStage, is_a_pipeline
    from raytrain.experiments.searching import axes_of

    load: Callable[[list[str]], SpecFile] = partial(loaded_spec, spec)
    swept = None
    if is_a_pipeline(spec):
        swept = SweptStage(spec, vary if isinstance(vary, Mapping) else axes_of(vary))
        load = swept.load
        vary = swept.axes
    members = []
    name = ""
    for point, overrides, offset in variations(load, vary, seeds, budget, search_seed):
        loaded = load(overrides)
        name = loaded.spec.name
        members.append((make_member(loaded.spec, point, offset, seeds), loaded))
    return Members(name, members, swept.earlier if swept else [], swept.left_out if swept else [])
