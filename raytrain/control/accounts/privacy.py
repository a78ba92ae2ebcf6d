"""What a caller sees of other users' work. Every route that shows such work passes it through a `Viewer`.

A run's data, command line and output are its owner's and the admins'. Other members see the queue, the
labels, the numbers and the settings that a group compares. A visitor to a public queue sees less.
"""

import hmac
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, fields, replace
from functools import cached_property
from pathlib import PurePosixPath
from typing import Any, TypeVar

from raytrain.errors import DIVERGED, LOSS_DIVERGED, Forbidden
from raytrain.experiments.command_lines import SEED
from raytrain.experiments.runs import OWN_SETTING, ComparedRun, PinnedData
from raytrain.home import Home
from raytrain.metrics import Record, is_score
from raytrain.spec.loading import without_preparation_key
from raytrain.spec.sharing import SpecView, holds_no_text, without_outputs
from raytrain.store import Store
from raytrain.store.searching import Veil
from raytrain.types.lifecycle import AWAITS_ITS_START_TIME, State
from raytrain.types.provenance import Provenance
from raytrain.types.runs import EVALUATION, KEPT, TRAINING, Run, RunDetail
from raytrain.types.scores import Scores
from raytrain.types.status import CacheEntry, Status, WorkerStatus
from raytrain.types.sweeps import Sweep
from raytrain.types.users import NOBODY, Caller

R = TypeVar("R", bound=Run)
T = TypeVar("T")
PRIVATE = "(private)"
WITHHELD = "only its owner and the admins see why"

# The fields of a run that others see as they are. All others are emptied, so a new one is private.
_SHARED_FIELDS = frozenset(
    """id name owner state priority kind tags project note sweep parent parent_step after request what_next
    parameters step total_steps last_step tokens total_tokens planned_tokens loss val_loss test_loss
    score values tokens_per_second seconds seconds_left place expected_start until attempts workers exit_code
    created_at queued_at started_at finished_at peak_bytes flops_per_step time holds_up
    start_at borrowed_gpus workers_reason
    has_diverged expected_start_is_limit seconds_left_is_limit""".split()  # noqa: SIM905
)
_SHARED_OF_A_COMMAND = ("priority", "host", "gpus", "cpus", "memory", "time", "preemptible")


class Viewer:
    """Redacts records for one caller. It caches settings, so make a new one for each request."""

    def __init__(self, home: Home, store: Store, caller: Caller) -> None:
        self._home = home
        self._store = store
        self.caller = caller

    def owns(self, run_id: str) -> bool:
        return self.caller.is_admin or self.caller.owns(self._store.views.get(run_id).owner)

    # Runs

    def runs(self, runs: Sequence[R]) -> list[R]:
        of_others = [run.id for run in runs if not self.caller.owns(run.owner)]
        privately_named = self._store.views.with_private_names(of_others) if of_others else set()
        return [
            run if self.caller.owns(run.owner) else self._redacted(run, run.id in privately_named)
            for run in runs
        ]

    def detail(self, run_id: str) -> RunDetail:
        whole = self._store.views.detail(run_id)
        whole = replace(whole, spec=without_preparation_key(whole.spec))
        (seen,) = self.runs([whole])
        if not seen.is_redacted:
            return whole
        return replace(
            seen,
            spec=self.spec(whole.owner, whole.kind, whole.spec) | {"name": seen.name},
            history=[replace(attempt, detail=None) for attempt in whole.history],
            events=[replace(event, message="") for event in whole.events],
            fast_paths=[replace(path, reason="") for path in whole.fast_paths],
        )

    def _redacted(self, run: R, has_private_name: bool) -> R:
        changes: dict[str, Any] = {
            field.name: None if field.default_factory is MISSING else field.default_factory()
            for field in fields(run)
            if field.name not in _SHARED_FIELDS
        }
        changes |= {"is_redacted": True, "reason": _shared_reason(run)}
        if has_private_name:
            changes["name"] = run.kind
        if self.caller is NOBODY:
            changes |= {"workers": [], "note": None, "reason": run.reason if run.place else None}
        elif run.hub_private is False:
            changes |= {"hub_url": run.hub_url, "hub_step": run.hub_step, "hub_private": False}
        return replace(run, **changes)

    def curve(self, run_id: str, records: list[Record]) -> list[Record]:
        """Hides private source names in the metrics of a mixture, such as `val_loss/NAME`."""
        aliases = self.source_aliases(run_id)
        if not aliases:
            return records
        return [_with_aliases(record, aliases) for record in records]

    def provenance(self, run_id: str, whole: Provenance) -> Provenance:
        if self.owns(run_id):
            return whole
        sources = [source for source in whole.sources if self._is_shared(source.location)]
        return Provenance(
            sources=sources,
            environments=whole.environments,
            sizes=whole.sizes,
            reproduction=whole.reproduction,
        )

    def scores(self, run_id: str, whole: Scores) -> Scores:
        owner = self._store.views.get(run_id).owner
        if self.caller.owns(owner):
            return whole
        privately_named = self._store.views.with_private_names([score.model for score in whole.results])
        results = [
            replace(
                score,
                model=self._specs_of(owner).value("model.from", score.model),
                name=None if score.model in privately_named else score.name,
            )
            for score in whole.results
        ]
        are_all_shared = all(self._is_shared(score.model) for score in whole.results)
        return Scores(results, whole.differences if are_all_shared else [])

    # Specs

    def spec(self, owner: str, kind: str, values: Mapping[str, Any]) -> dict[str, Any]:
        if self.caller.owns(owner):
            return dict(values)
        if kind in (TRAINING, EVALUATION):
            return self._specs_of(owner).spec(values)
        seen = {key: values[key] for key in _SHARED_OF_A_COMMAND if key in values}
        if kind in KEPT:
            seen |= {"command": [PRIVATE], "folder": PRIVATE}
        return seen

    def submitted_spec(self, run_id: str, *, as_written: bool) -> dict[str, Any]:
        """A written spec may have any form and cannot be masked, so others get the submitted one."""
        runs = self._store.runs
        (run,) = self.runs([self._store.views.get(run_id)])
        if run.is_redacted:
            values = self.spec(run.owner, run.kind, runs.submitted_spec(run_id)) | {"name": run.name}
        elif as_written:
            values = runs.written_spec(run_id)
        else:
            values = runs.submitted_spec(run_id)
        return without_preparation_key(values)

    def require_repeatable(self, run_id: str) -> None:
        """Others may repeat a run only if its spec hides nothing from them: a masked spec cannot train."""
        run = self._store.views.get(run_id)
        values = self._store.runs.submitted_spec(run_id)
        if self.caller.owns(run.owner):
            return
        if self.spec(run.owner, run.kind, values) != without_outputs(values):
            raise Forbidden(
                f"run {run_id} takes files or text that are {run.owner}'s own, so only they and admins can "
                f"repeat it. `raytrain show {run_id} --json` has its other settings"
            )

    def recipe(self, run_id: str, values: dict[str, Any]) -> dict[str, Any]:
        self.require_repeatable(run_id)
        (run,) = self.runs([self._store.views.get(run_id)])
        if not run.is_redacted:
            return values
        return without_outputs(values) | {"name": run.name}

    def source_aliases(self, run_id: str) -> dict[str, str]:
        run = self._store.views.get(run_id)
        if self.caller.owns(run.owner) or run.kind != TRAINING:
            return {}
        return self._specs_of(run.owner).source_aliases(self._store.runs.spec(run_id))

    def _specs_of(self, owner: str) -> SpecView:
        def mask(text: str) -> str:
            # Equal texts of one owner get equal masks, so that a comparison still groups their seeds. The key
            # and the owner's name keep anybody else from trying texts until one matches.
            digest = hmac.new(self._key, f"{owner}\0{text}".encode(errors="replace"), "sha256")
            return f"(private {digest.hexdigest()[:8]})"

        return SpecView(self._is_shared, mask)

    def _is_shared(self, name: str) -> bool:
        """True for Hub ids, runs, the caller's own uploads, and paths that the admin has opened to all."""
        if name.startswith("s3://"):
            return any(
                f"{name}/".startswith(f"{each}/") for each in self._allowed if each.startswith("s3://")
            )
        if not name.startswith("/"):
            return True
        path = PurePosixPath(name)
        if ".." in path.parts:
            return False
        if path.is_relative_to(self._home.root):
            return any(path.is_relative_to(self._home.bundles / each) for each in self._own_bundles)
        return any(path.is_relative_to(each) for each in self._allowed if each.startswith("/"))

    @cached_property
    def _key(self) -> bytes:
        return self._home.token.encode()

    @cached_property
    def _allowed(self) -> list[str]:
        return self._store.cluster.settings().allowed

    @cached_property
    def _own_bundles(self) -> list[str]:
        return list(self._store.uploads.bundle_ids(self.caller.name)) if self.caller.name else []

    @property
    def veil(self) -> Veil | None:
        """What a search must hide. Its filters and its order would otherwise reveal redacted values."""
        return None if self.caller.is_admin else Veil(self.caller.name, self.spec, holds_no_text)

    # Experiments

    def trials(self, trials: Sequence[ComparedRun]) -> list[ComparedRun]:
        """Redacts runs before they are compared, so that no label, note or verdict reveals anything."""
        whole = self._store.views.by_id([trial.id for trial in trials])
        runs = {run.id: run for run in self.runs(list(whole.values()))}
        return [
            self._trial(trial, runs[trial.id]) if runs[trial.id].is_redacted else trial for trial in trials
        ]

    def _trial(self, trial: ComparedRun, run: Run) -> ComparedRun:
        if trial.is_command:
            settings = self._arguments(run, trial.settings)
            settings |= {"command": PRIVATE, OWN_SETTING: trial.settings[OWN_SETTING]}
            overrides = self._arguments(run, trial.overrides)
            return replace(trial, name=run.name, settings=settings, overrides=overrides)
        data = tuple(self._pinned_data(run, each) for each in trial.data)
        settings = self._settings(run, trial.settings)
        for each in data:
            if f"{each.key}.content" in settings:
                settings[f"{each.key}.content"] = each.hash
        return replace(
            trial,
            name=run.name,
            settings=settings,
            data=data,
            resolved=self._settings(run, trial.resolved),
            overrides=self._overrides(run, trial.overrides),
            others=_with_aliases(trial.others, self.source_aliases(run.id)),
        )

    def _arguments(self, run: Run, values: Mapping[str, Any]) -> dict[str, Any]:
        """What a sweep varied in a command is a part of its command line, even where it is a number."""
        mask = self._specs_of(run.owner).mask
        return {key: value if key == SEED else mask(repr(value)) for key, value in values.items()}

    def _pinned_data(self, run: Run, data: PinnedData) -> PinnedData:
        """A private file's hash is masked too, since it would confirm a guess at the file's content."""
        mask = self._specs_of(run.owner).mask
        if data.use == "task":
            return replace(data, hash=mask(data.hash), files={})
        if self._is_shared(data.location):
            return data
        return replace(data, location=mask(data.location), hash=mask(data.hash), files={})

    def _settings(self, run: Run, values: Mapping[str, Any]) -> dict[str, Any]:
        """Masks values of the run's spec that are given by their dotted keys."""
        view = self._specs_of(run.owner)
        aliases = self.source_aliases(run.id)
        seen = {}
        for key, value in values.items():
            is_private_name = key.startswith("data.") and key.endswith(".name") and value in aliases
            seen[_aliased(key, aliases)] = aliases[value] if is_private_name else view.value(key, value)
        return seen

    def _overrides(self, run: Run, values: Mapping[str, Any]) -> dict[str, Any]:
        if run.kind in KEPT:
            return self._arguments(run, values)
        view = self._specs_of(run.owner)
        aliases = self.source_aliases(run.id) if any(".weights." in key for key in values) else {}
        return {_aliased(key, aliases): view.override(key, value) for key, value in values.items()}

    def sweep(self, whole: Sweep) -> Sweep:
        if self.caller.owns(whole.owner):
            return whole
        members = {
            seen.id: replace(seen, overrides=self._overrides(member, member.overrides))
            for member, seen in zip(whole.runs, self.runs(whole.runs), strict=True)
        }
        best = whole.best
        if best:
            best = replace(
                best, name=members[best.id].name, overrides=self._overrides(members[best.id], best.overrides)
            )
        # The note may name private files. A comparison gives the same reason, with those masked.
        note = whole.note and f"`raytrain compare {whole.id}` says why"
        return replace(whole, runs=list(members.values()), best=best, note=note)

    # The cluster

    def cache(self, entries: Sequence[CacheEntry]) -> list[CacheEntry]:
        if self.caller.is_admin:
            return list(entries)
        if self.caller is NOBODY:
            return []
        return [self._cache_entry(entry) for entry in entries]

    def _cache_entry(self, entry: CacheEntry) -> CacheEntry:
        if entry.tokenizer and not self._is_shared(entry.tokenizer):
            entry = replace(entry, tokenizer=PRIVATE, reason=None)
        is_own = PurePosixPath(entry.source).is_relative_to(self._home.bundles)
        if not self._is_shared(entry.source):
            return replace(entry, source=PRIVATE, reason=None)
        # The reason for a failure may quote a record, or the template of whoever read the source.
        return entry if is_own else replace(entry, reason=None)

    def status(self, whole: Status) -> Status:
        if self.caller.is_admin:
            return whole
        storage = replace(whole.storage, damaged=[])
        if self.caller is NOBODY:
            archive = "an archive" if storage.archive else None
            storage = replace(storage, home="", archive=archive, warning=None)
        elif storage.archive and storage.warning:
            storage = replace(storage, warning="the archive needs an admin's attention")
        return replace(
            whole,
            running=self.runs(whole.running),
            queued=self.runs(whole.queued),
            paused=self.runs(whole.paused),
            recent=self.runs(whole.recent),
            workers=list(map(self._worker, whole.workers)),
            cache=self.cache(whole.cache),
            storage=storage,
        )

    def _worker(self, worker: WorkerStatus) -> WorkerStatus:
        """Hides the names of other users' GPU processes, since a name is a part of a command line."""
        if self.caller is NOBODY:
            return replace(worker, others=[])
        processes = [
            process if process.user == self.caller.name else replace(process, name=PRIVATE)
            for process in worker.others
        ]
        return replace(worker, others=processes)


def _with_aliases(values: Mapping[str, T], aliases: Mapping[str, str]) -> dict[str, T]:
    def aliased(metric: str) -> str:
        name, slash, source = metric.partition("/")
        if not slash or is_score(metric):
            return metric
        return f"{name}/{aliases.get(source, source)}"

    return {aliased(metric): value for metric, value in values.items()}


def _aliased(key: str, aliases: Mapping[str, str]) -> str:
    """Hides a private source name in the key of a stage's weight, such as `data.stages.0.weights.NAME`."""
    stage, weights, source = key.partition(".weights.")
    return stage + weights + aliases.get(source, source)


def _shared_reason(run: Run) -> str | None:
    """Others see the scheduler's reasons, which are about the queue. Any other may quote data or output."""
    if not run.reason or run.place or run.reason in (run.what_next, LOSS_DIVERGED, AWAITS_ITS_START_TIME):
        return run.reason
    if run.reason.startswith(DIVERGED):
        return DIVERGED
    return WITHHELD if run.state in (State.FAILED, State.STOPPED) else None
