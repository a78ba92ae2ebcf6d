"""The HTTP API from Python."""

import getpass
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TypeAlias
from urllib.parse import quote

from raytrain.connection import Connection
from raytrain.downloads import unpack_into
from raytrain.errors import BadInput
from raytrain.findings import Diagnosis, Insight
from raytrain.metrics import Record
from raytrain.pacing import pauses
from raytrain.runs import Checkpoints, LogLine, Priority, Run, RunDetail, State
from raytrain.status import CacheBuild, CacheEntry, Outlook, Settings, Status, Usage, UserPolicy

if TYPE_CHECKING:
    from raytrain.spec import SpecFile

SpecSource: TypeAlias = "str | os.PathLike[str] | Mapping[str, Any] | SpecFile"
POLL_SECONDS = 0.05


class Client:
    """Without arguments it uses RAYTRAIN_URL and RAYTRAIN_TOKEN, or else this machine's service.

    Wherever a method takes `run`, that is an id, the start of one, or a name.
    """

    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self._connection = Connection(url, token)
        self._call = self._connection.call

    @property
    def url(self) -> str:
        return self._connection.url

    def submit(
        self,
        spec: SpecSource,
        overrides: Sequence[str] = (),
        *,
        owner: str | None = None,
        request_key: str | None = None,
    ) -> RunDetail:
        """Submits with the same `request_key` make one run. The client's own retries always do."""
        loaded = _loaded(spec, overrides)
        owner = owner or default_owner()
        headers = {"Idempotency-Key": quote(request_key or secrets.token_hex(16))}
        with loaded.origins.tracing():
            return self._call(
                RunDetail, "POST", "/runs", {"spec": loaded.spec.to_json(), "owner": owner}, headers
            )

    def show(self, run: str) -> RunDetail:
        return self._call(RunDetail, "GET", "/runs:find", run=run)

    def runs(
        self,
        states: Sequence[State] = (),
        *,
        owner: str | None = None,
        name: str | None = None,
        limit: int | None = None,
    ) -> list[Run]:
        """Newest first. `name` may hold `*` and `?`."""
        return self._call(list[Run], "GET", "/runs", state=states, owner=owner, name=name, limit=limit)

    def watch(self, run: str) -> Iterator[RunDetail]:
        """The run, again and again, until it is over."""
        yield (current := self.show(run))
        for pause in pauses(POLL_SECONDS):
            if current.state.is_final:
                return
            time.sleep(pause)
            yield (current := self.show(current.id))

    def wait(self, run: str, timeout: float | None = None) -> RunDetail:
        """Returns the run once it is over, whether or not it succeeded."""
        began = time.monotonic()
        for current in self.watch(run):
            if timeout is not None and time.monotonic() - began > timeout and not current.state.is_final:
                raise TimeoutError(f"run {current.id} is still {current.state} after {timeout:g} s")
        return current

    def _path(self, run: str, action: str) -> str:
        return f"/runs/{self.show(run).id}/{action}"

    def metrics(self, run: str, after_step: int = 0) -> list[Record]:
        return self._call(list[Any], "GET", self._path(run, "metrics"), after=after_step)

    def diagnosis(self, run: str) -> Diagnosis:
        return self._call(Diagnosis, "GET", self._path(run, "diagnosis"))

    def insight(self, run: str) -> Insight:
        return self._call(Insight, "GET", self._path(run, "insight"))

    def last_lines(self, run: str, count: int, after_id: int = 0) -> list[LogLine]:
        return self._call(list[LogLine], "GET", self._path(run, "logs"), last=count, after=after_id)

    def logs(self, run: str, *, follow: bool = False) -> Iterator[LogLine]:
        run_id, after = self.show(run).id, 0
        for pause in pauses(POLL_SECONDS):
            is_over = not follow or self.show(run_id).state.is_final
            while lines := self._call(list[LogLine], "GET", f"/runs/{run_id}/logs", after=after):
                yield from lines
                after = lines[-1].id
            if is_over:
                return
            time.sleep(pause)

    def cancel(self, run: str) -> Run:
        return self._call(Run, "POST", self._path(run, "cancel"))

    def pause(self, run: str) -> Run:
        """A running run stays running until its checkpoint is written."""
        return self._call(Run, "POST", self._path(run, "pause"))

    def resume(self, run: str, workers: int | None = None) -> Run:
        return self._call(Run, "POST", self._path(run, "resume"), {"workers": workers})

    def retry(self, run: str) -> Run:
        return self._call(Run, "POST", self._path(run, "retry"))

    def restart(self, run: str) -> Run:
        """From its newest checkpoint, without writing another."""
        return self._call(Run, "POST", self._path(run, "restart"))

    def ask_for_a_sample(self, run: str) -> Run:
        """A running run adds one to those of `insight`, after its next step."""
        return self._call(Run, "POST", self._path(run, "sample"))

    def sign_in_url(self) -> str:
        """It signs one browser in, within five minutes."""
        code = self._call(dict[str, str], "POST", "/passes", {"path": "/token"})["value"]
        return f"{self.url}/#pass={code}"

    def set_priority(self, run: str, priority: Priority | str) -> Run:
        return self._call(Run, "POST", self._path(run, "priority"), {"priority": priority})

    def checkpoints(self, run: str) -> Checkpoints:
        return self._call(Checkpoints, "GET", self._path(run, "checkpoints"))

    def export(
        self,
        run: str,
        folder: str | os.PathLike[str],
        *,
        step: int | Literal["best"] | None = None,
        adapter: bool = False,
        overwrite: bool = False,
    ) -> int:
        """Write a checkpoint, by default the newest, as a `transformers` folder, and return its step."""
        with self._connection.open("GET", self._path(run, "model"), step=step, adapter=adapter) as response:
            unpack_into(response, Path(folder), overwrite=overwrite)
            return int(response.headers["Raytrain-Step"])

    def fetch_files(self, run: str, folder: str | os.PathLike[str]) -> list[Path]:
        """Its TensorBoard events and profiler traces."""
        with self._connection.open("GET", self._path(run, "files")) as response:
            return unpack_into(response, Path(folder), overwrite=True)

    def resolve(self, spec: dict[str, Any]) -> dict[str, Any]:
        """The spec with what follows from the runs that it names."""
        return self._call(dict[str, Any], "POST", "/plan/spec", {"spec": spec})

    def outlook(self, spec: dict[str, Any]) -> Outlook:
        return self._call(Outlook, "POST", "/plan/outlook", {"spec": spec})

    def status(self) -> Status:
        return self._call(Status, "GET", "/status")

    def cache(self) -> list[CacheEntry]:
        return self._call(list[CacheEntry], "GET", "/cache")

    def build_cache(
        self, spec: SpecSource, overrides: Sequence[str] = (), *, whole: bool = False
    ) -> CacheBuild:
        """Start tokenizing what the spec trains on or, with `whole`, its sources to their ends."""
        loaded = _loaded(spec, overrides)
        with loaded.origins.tracing():
            return self._call(
                CacheBuild, "POST", "/cache/builds", {"spec": loaded.spec.to_json(), "whole": whole}
            )

    def cache_build(self, build_id: str) -> CacheBuild:
        return self._call(CacheBuild, "GET", f"/cache/builds/{quote(build_id, safe='')}")

    def remove_cache_entry(self, key: str) -> CacheEntry:
        if not key.isalnum():
            raise BadInput(f'"{key}" is no cache key; `raytrain cache ls` lists them')
        return self._call(CacheEntry, "DELETE", f"/cache/{quote(key)}")

    def usage(self) -> list[Usage]:
        return self._call(list[Usage], "GET", "/usage")

    def set_user(self, user: str, **policy: float | None) -> UserPolicy:
        """Takes the fields of `UserPolicy`. A limit of None lifts it."""
        return self._call(UserPolicy, "PATCH", "/usage", {"user": user, **policy})

    def settings(self) -> Settings:
        return self._call(Settings, "GET", "/settings")

    def change_settings(self, **changes: object) -> Settings:
        """Takes the fields of `Settings`, except `drained`."""
        return self._call(Settings, "PATCH", "/settings", changes)

    def drain(self, node: str, gpu: int | None = None, *, drained: bool = True) -> Settings:
        return self._call(Settings, "POST", "/drain", {"node": node, "gpu": gpu, "drained": drained})


def default_owner() -> str:
    return os.environ.get("RAYTRAIN_USER") or getpass.getuser()


def _loaded(spec: SpecSource, overrides: Sequence[str]) -> "SpecFile":
    from raytrain.spec import SpecFile, load_spec  # pydantic is slow to import, and few calls need it

    if not isinstance(spec, SpecFile):
        return load_spec(spec, overrides)
    if overrides:
        raise BadInput("a spec that is loaded already takes no overrides; give them to load_spec")
    return spec
