"""Submitting runs, following them and changing them."""

import secrets
import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from raytrain.client.base import POLL_SECONDS, Base, SpecSource, loaded_spec, segment
from raytrain.errors import BadInput
from raytrain.metrics import Record
from raytrain.types.findings import Diagnosis, Insight
from raytrain.types.lifecycle import State
from raytrain.types.previews import Preview
from raytrain.types.runs import LogLine, Priority, Run, RunDetail, RunList
from raytrain.types.searches import Found
from raytrain.types.status import Outlook, Removal
from raytrain.utils.backoff import pauses
from raytrain.utils.start_times import StartTime, start_time

if TYPE_CHECKING:
    from raytrain.client.uploads import Progress

REMOVALS_AT_ONCE = 1000


class RunMethods(Base):
    def submit(
        self,
        spec: SpecSource,
        overrides: Sequence[str] = (),
        *,
        owner: str | None = None,
        request_key: str | None = None,
        progress: "Progress" = lambda *_: None,
        after: Sequence[str] = (),
        at: StartTime | None = None,
    ) -> RunDetail:
        """Submits with the same `request_key` make one run. The client's own retries always do.

        It does not start before `at`, which is a datetime, or text such as "22:00" or "+2h".
        """
        start_at = start_time(at)
        loaded = loaded_spec(self._with_tables(spec), overrides)
        headers = {"Idempotency-Key": quote(request_key or secrets.token_hex(16))}
        with loaded.origins.tracing():
            body = self._submission(loaded, owner, progress) | ({"after": after} if after else {})
            body |= {"at": start_at} if start_at else {}
            return self._call(RunDetail, "POST", "/runs", body, headers)

    def runs(
        self,
        states: Sequence[State] = (),
        *,
        owner: str | None = None,
        name: str | None = None,
        limit: int | None = None,
    ) -> list[Run]:
        """Newest first. `name` may hold `*` and `?`."""
        return RunList(
            self._call(list[Run], "GET", "/runs", state=states, owner=owner, name=name, limit=limit)
        )

    def search(
        self,
        text: str = "",
        *,
        states: Sequence[State] = (),
        tags: Sequence[str] = (),
        where: Sequence[str] = (),
        name: str | None = None,
        project: str | None = None,
        owner: str | None = None,
        since: float | None = None,
        until: float | None = None,
        sort: Sequence[str] = (),
        columns: Sequence[str] = (),
        limit: int | None = None,
        offset: int = 0,
    ) -> Found:
        """`where` is as in "optimizer.lr>1e-3". A key of `sort` that starts with - descends."""
        filters = {"state": states, "tag": tags, "where": where, "project": project, "owner": owner}
        shape = {"sort": sort, "column": columns, "limit": limit, "offset": offset}
        query: dict[str, Any] = filters | shape | {"text": text, "name": name, "since": since, "until": until}
        return self._call(Found, "GET", "/runs:search", **query)

    def label(self, run: str, **changes: str | Sequence[str] | None) -> Run:
        """With `name`, `note`, `project`, `add_tags` or `remove_tags`. None removes a note or project."""
        return self._call(Run, "PATCH", f"/runs/{self.show(run).id}", changes)

    def watch(self, run: str) -> Iterator[RunDetail]:
        """The run, again and again, until it is over."""
        current = self.show(run)
        yield current
        for pause in pauses(POLL_SECONDS):
            if current.has_ended:
                return
            time.sleep(pause)
            current = self.show(current.id)
            yield current

    def wait(self, run: str, timeout: float | None = None) -> RunDetail:
        """Returns the run once it is over, whether or not it succeeded."""
        began = time.monotonic()
        for current in self.watch(run):
            if timeout is not None and time.monotonic() - began > timeout and not current.state.is_final:
                raise TimeoutError(f"run {current.id} is still {current.state} after {timeout:g} s")
        return current

    def written_spec(self, run: str) -> dict[str, Any]:
        """As its user wrote it, with the overrides and without any default."""
        return self._call(dict[str, Any], "GET", self._path(run, "spec"), written=True)

    def metrics(self, run: str, after_step: int = 0) -> list[Record]:
        return self._call(list[Any], "GET", self._path(run, "metrics"), after=after_step)

    def diagnosis(self, run: str) -> Diagnosis:
        return self._call(Diagnosis, "GET", self._path(run, "diagnosis"))

    def insight(self, run: str) -> Insight:
        return self._call(Insight, "GET", self._path(run, "insight"))

    def last_log_lines(self, run: str, count: int, after_id: int = 0) -> list[LogLine]:
        return self._call(list[LogLine], "GET", self._path(run, "logs"), last=count, after=after_id)

    def log_lines(self, run_id: str, after_id: int = 0) -> list[LogLine]:
        """The next 10,000 at most."""
        return self._call(list[LogLine], "GET", f"/runs/{segment(run_id)}/logs", after=after_id)

    def logs(self, run: str, *, follow: bool = False) -> Iterator[LogLine]:
        run_id = self.show(run).id
        after = 0
        for pause in pauses(POLL_SECONDS):
            is_over = not follow or self.show(run_id).has_ended
            while lines := self.log_lines(run_id, after):
                yield from lines
                after = lines[-1].id
            if is_over:
                return
            time.sleep(pause)

    def cancel(self, run: str) -> Run:
        return self._call(Run, "POST", self._path(run, "cancel"))

    def stop(self, run: str) -> Run:
        """A worker scores and saves it, and it ends as `stopped`. One that waits at step 0 is cancelled."""
        return self._call(Run, "POST", self._path(run, "stop"))

    def pause(self, run: str) -> Run:
        """A running run stays running until its checkpoint is written."""
        return self._call(Run, "POST", self._path(run, "pause"))

    def resume(self, run: str, workers: int | None = None) -> Run:
        return self._call(Run, "POST", self._path(run, "resume"), {"workers": workers})

    def restart(self, run: str) -> Run:
        """From its newest checkpoint, without writing another."""
        return self._call(Run, "POST", self._path(run, "restart"))

    def ask_for_a_sample(self, run: str) -> Run:
        """A running run adds one to those of `insight`, after its next step."""
        return self._call(Run, "POST", self._path(run, "sample"))

    def set_priority(self, run: str, priority: Priority | str) -> Run:
        return self._call(Run, "POST", self._path(run, "priority"), {"priority": priority})

    def plan_removal(self, runs: Sequence[str]) -> list[Removal]:
        """What removing these runs and sweeps would take. It changes nothing."""
        removals: list[Removal] = []
        for start in range(0, len(runs), REMOVALS_AT_ONCE):
            some = runs[start : start + REMOVALS_AT_ONCE]
            removals += self._call(list[Removal], "POST", "/plan/removal", {"runs": some})
        return list({each.run: each for each in removals}.values())

    def remove(self, run: str, *, dry_run: bool = False) -> Removal:
        """`run` is an id, six or more of its first characters, or a name that only one run has."""
        planned = self.plan_removal([run])
        if not planned or planned[0].sweep:
            raise BadInput(f'"{run}" is a sweep: remove each run that `plan_removal` gives for it')
        return planned[0] if dry_run else self._call(Removal, "DELETE", f"/runs/{planned[0].run}")

    def resolve(self, spec: dict[str, Any]) -> dict[str, Any]:
        """The spec with what follows from the runs that it names."""
        return self._call(dict[str, Any], "POST", "/plan/spec", {"spec": spec})

    def preview(self, spec: SpecSource, overrides: Sequence[str] = (), *, count: int = 3) -> Preview:
        """What a model would see of the spec's data, as the service reads it."""
        loaded = loaded_spec(self._with_tables(spec), overrides)
        with loaded.origins.tracing():
            body = {"spec": self._reachable(loaded, lambda *_: None)}
            return self._call(Preview, "POST", "/preview", body, count=count)

    def outlook(self, spec: dict[str, Any]) -> Outlook:
        return self._call(Outlook, "POST", "/plan/outlook", {"spec": spec})
