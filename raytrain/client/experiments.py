"""Sweeps and forks."""

import secrets
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from raytrain.client.base import Base, SpecSource, default_owner, loaded_spec
from raytrain.errors import BadInput, NotFound
from raytrain.types.runs import Checkpoints, RunDetail
from raytrain.types.sweeps import Sweep, SweepCost, SweepSummary
from raytrain.utils.backoff import pauses

if TYPE_CHECKING:
    from raytrain.client.uploads import Progress
    from raytrain.spec import SpecFile

POLL_SECONDS = 0.5


class Experiments(Base):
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
        name, members = members_of(spec, vary, seeds, budget, search_seed)
        sent: dict[Any, str] = {}
        body = {
            "name": name,
            "owner": owner or self.identity().name or default_owner(),
            "halving": halving,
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
        written |= {"name": f"{parent.name[:190]}-fork", "publish": None}
        written["checkpoint"]["from"] = f"run:{parent.id}@{at}"
        loaded = loaded_spec(written, overrides)
        if loaded.spec.schedule.min_lr == written["schedule"]["min_lr"] and written["optimizer"]["lr"]:
            loaded.spec.schedule.min_lr *= loaded.spec.optimizer.lr / written["optimizer"]["lr"]
        headers = {"Idempotency-Key": secrets.token_hex(16)}
        loaded.origins.file = ""
        with loaded.origins.tracing():
            return self._call(RunDetail, "POST", "/runs", self._submission(loaded, owner, progress), headers)


def members_of(
    spec: SpecSource,
    vary: Mapping[str, Any] | Sequence[str],
    seeds: int,
    budget: int | None,
    search_seed: int,
) -> tuple[str, list[tuple[dict[str, Any], "SpecFile"]]]:
    """The sweep's name, and each member with what tells it from the others. It needs no service."""
    from raytrain.experiments import searching
    from raytrain.spec.values import MAX_NAME_LENGTH

    if seeds < 1 or (budget is not None and budget < 1):
        raise BadInput("seeds and budget count from 1")
    given = vary if isinstance(vary, Mapping) else searching.axes_of(vary)
    axes = {str(key): searching.axis_of(str(key), values) for key, values in given.items()}
    members, name = [], ""
    for point in searching.points_of(axes, budget, seeds, search_seed):
        values = {key: point[key] if key in point else axis[0] for key, axis in axes.items()}  # type: ignore[index]
        if seeds > 1 and "train.seed" in point:
            raise BadInput("either vary train.seed, or give a number of seeds")
        for offset in range(seeds):
            loaded = loaded_spec(spec, searching.as_overrides(values))
            loaded.spec.train.seed += offset
            own = point | ({"train.seed": loaded.spec.train.seed} if seeds > 1 else {})
            name = loaded.spec.name
            loaded.spec.name = f"{name[:80]}-{searching.label_of(own) or 1}"[:MAX_NAME_LENGTH]
            members.append((own, loaded))
    return name, members
