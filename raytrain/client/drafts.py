"""Forks, reruns and sweeps that start from a run. The service decides what each means."""

import logging
import secrets
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from raytrain.client.base import Base
from raytrain.client.origins import git_state, origin_here
from raytrain.errors import BadInput, dotted
from raytrain.types.provenance import Change, Provenance
from raytrain.types.runs import RunDetail
from raytrain.types.sweeps import DraftPlan, PlacedPath, StartAs, Submitted, Sweep
from raytrain.utils import hub

if TYPE_CHECKING:
    from raytrain.client.uploads import Progress
    from raytrain.spec.loading import Origins

log = logging.getLogger(__name__)


class DraftMethods(Base):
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
        draft = {"run": self.show(run).id, "start_as": "fork", "at": at, "changes": list(overrides)}
        forked = self._submit_draft(draft, owner, progress).run
        assert forked
        return forked

    def rerun(
        self,
        run: str,
        overrides: Sequence[str] = (),
        *,
        allow_changed_data: bool = False,
        from_start: bool = False,
        owner: str | None = None,
        progress: "Progress" = lambda *_: None,
        tell: Callable[[Change], None] = lambda _: None,
    ) -> RunDetail:
        """Submits it again, with its own code as it was. `tell` first hears each change.

        A fork goes on from the same checkpoint again, unless it is to train `from_start`.
        """
        run_id = self.show(run).id
        for change in self.changes(run_id):
            tell(change)
        draft = {"run": run_id, "start_as": "copy" if from_start else "rerun", "changes": list(overrides)}
        again = self._submit_draft(draft, owner, progress, allow_changed_data).run
        assert again
        return again

    def sweep_from(
        self,
        run: str,
        vary: Sequence[str] = (),
        overrides: Sequence[str] = (),
        *,
        start_as: StartAs = "rerun",
        at: int | Literal["best"] | None = None,
        seeds: int = 1,
        allow_changed_data: bool = False,
        owner: str | None = None,
        progress: "Progress" = lambda *_: None,
    ) -> Sweep:
        """A sweep of reruns, copies or forks. Each of `vary` is as in "optimizer.lr=1e-3,3e-3"."""
        draft = {"run": self.show(run).id, "start_as": start_as, "at": at, "changes": list(overrides)}
        draft |= {"vary": list(vary), "seeds": seeds}
        sweep = self._submit_draft(draft, owner, progress, allow_changed_data).sweep
        assert sweep
        return sweep

    def changes(self, run: str) -> list[Change]:
        """How its data, the git commit here and the service's libraries differ from those that it had."""
        found = self._call(list[Change], "GET", self._path(run, "changes"))
        then = self.provenance(run)
        commit, is_dirty = git_state(Path.cwd())
        if then.commit and commit and (then.is_dirty or is_dirty or commit != then.commit):
            before = _commit_text(then.commit, then.is_dirty)
            now = _commit_text(commit, is_dirty)
            found.append(
                Change("code", f"it was submitted at the commit {before}, and this folder is at {now}")
            )
        return found

    def provenance(self, run: str) -> Provenance:
        return self._call(Provenance, "GET", self._path(run, "provenance"))

    def _submit_draft(
        self, draft: dict[str, Any], owner: str | None, progress: "Progress", allow_changed_data: bool = False
    ) -> Submitted:
        plan = self._call(DraftPlan, "POST", "/plan/draft", draft)
        if "vary" in draft and len(plan.runs) == 1:
            raise BadInput("a sweep needs a key with several values, or several seeds")
        _note_what_cannot_apply(plan)
        origins = _origins_of([*draft["changes"], *draft.get("vary", ())])
        body = draft | {
            "at": plan.step,
            "paths": [asdict(path) for path in self._placed_paths(plan, origins, progress)],
            "allow_changed_data": allow_changed_data,
            "owner": owner or self.own_name(),
            "hub_token": hub.own_token() if "publish" in plan.runs[0].spec else None,
            "origin": origin_here(Path(), []),
        }
        with origins.tracing():
            return self._call(Submitted, "POST", "/drafts", body, {"Idempotency-Key": secrets.token_hex(16)})

    def _placed_paths(self, plan: DraftPlan, origins: "Origins", progress: "Progress") -> set[PlacedPath]:
        """Finds the files that the changes name, and sends them to a remote service.

        The paths that the run had are the service's, even where this machine has a file of the same name.
        """
        from raytrain.client.uploads import with_uploads
        from raytrain.spec.loading import anchor_paths, parse_spec
        from raytrain.spec.traits import Setting, settings_of

        def is_local(setting: Setting) -> bool:
            return any(setting.key[: len(key)] == key for key in origins.overrides)

        sent: dict[Any, str] = {}
        placed = set()
        for run in plan.runs:
            spec = parse_spec(run.spec)
            given = {setting.key: setting.value for setting in settings_of(spec)}
            anchor_paths(spec, Path.cwd(), origins)
            if not self._connection.is_own:
                spec = with_uploads(self._connection, spec, progress, sent, is_local)
            for setting in settings_of(spec):
                if is_local(setting) and setting.value != given[setting.key]:
                    placed.add(PlacedPath(given[setting.key], setting.value, dotted(setting.key)))
        return placed


def _note_what_cannot_apply(plan: DraftPlan) -> None:
    from raytrain.spec.loading import parse_spec
    from raytrain.spec.own_code import what_cannot_apply

    for note in what_cannot_apply(parse_spec(plan.runs[0].spec)):
        log.warning("note: %s", note)


def _origins_of(overrides: Sequence[str]) -> "Origins":
    from raytrain.spec.loading import Origins  # pydantic is slow to import, and few calls need it
    from raytrain.spec.overrides import parse_override

    keys = [parse_override(f"{override.partition('=')[0]}=")[0] for override in overrides]
    return Origins("", overrides=dict(zip(keys, overrides, strict=True)))


def _commit_text(commit: str, is_dirty: bool | None) -> str:
    return f"{commit[:12]} with changes" if is_dirty else commit[:12]
