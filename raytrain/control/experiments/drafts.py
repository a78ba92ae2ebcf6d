"""What a copy, a rerun, a fork and a sweep of them mean. Every client sends a draft, and gets these rules."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.artifacts.checkpoints import NoCheckpoint
from raytrain.control.accounts.privacy import Viewer
from raytrain.control.experiments.reruns import changes_since, rerun_spec
from raytrain.control.models.weights import Weights
from raytrain.control.specs import submitted_spec_of
from raytrain.errors import BadInput, Key, SpecError, dotted
from raytrain.experiments.members import make_member, variations
from raytrain.home import Home
from raytrain.spec import Spec, parse_spec
from raytrain.spec.loading import (
    Origins,
    as_unicode,
    mapping_in,
    overridden,
    parse_submitted_spec,
    without_preparation_key,
)
from raytrain.spec.sections.references import RUN_PREFIX, run_and_step
from raytrain.spec.traits import Names, Setting, settings_of
from raytrain.store import Store
from raytrain.types.sweeps import DraftedRun, DraftPlan, PlacedPath, StartAs
from raytrain.types.users import Caller

MAX_DRAFTED_CHARS = 2**24
_FLOORS = ("min_lr", "decay_to")  # the rates of the schedule that stand in a ratio to the peak


@dataclass(frozen=True)
class Template:
    """The spec that a draft's changes are applied to."""

    values: dict[str, Any]
    origins: Origins
    # The floors of the rate were filled in for the old peak, so they follow a new one.
    floors_follow_lr: bool = False
    step: int | None = None  # of a fork
    rerun_of: str | None = None


def template_in(text: str) -> Template:
    return Template(*mapping_in(text, "line", "data.sources and train.steps"))


def template_of(
    home: Home, store: Store, seen: Viewer, run_id: str, start_as: StartAs, at: int | str | None
) -> Template:
    if start_as == "fork":
        return _fork_template(home, store, seen.caller, run_id, at)
    if at is not None:
        raise BadInput(f"only a fork goes on from a step, and this is a {start_as}")
    values = seen.recipe(run_id, rerun_spec(store, run_id))
    is_fork = bool(submitted_spec_of(store, run_id).checkpoint.start)
    written_schedule = store.runs.written_spec(run_id).get("schedule")
    wrote_floor = not is_fork and isinstance(written_schedule, dict) and "min_lr" in written_schedule
    if is_fork and start_as == "copy":
        _start_from_the_beginning(store, seen, values)
        return Template(values, Origins(""), floors_follow_lr=True)
    return Template(values, Origins(""), floors_follow_lr=not wrote_floor, rerun_of=run_id)


def _start_from_the_beginning(store: Store, seen: Viewer, values: dict[str, Any]) -> None:
    """A fork names its parent's stored tokenizer and base model. Its copy names them as the first run did."""
    start = run_and_step(values["checkpoint"].pop("from"))
    values["train"].pop("pace", None)  # A timed run that starts anew goes by its own clock.
    while start and store.runs.exists(start[0]):
        ancestor = start[0]
        start = run_and_step(submitted_spec_of(store, ancestor).checkpoint.start)
        if not start:
            first = seen.recipe(ancestor, rerun_spec(store, ancestor))
            values["data"]["tokenizer"] = first["data"].get("tokenizer")
            if "from" in values["model"]:
                values["model"]["from"] = first["model"]["from"]
            if values.get("distill", {}).get("teacher", "").startswith("stored:") and "distill" in first:
                values["distill"]["teacher"] = first["distill"]["teacher"]


def _fork_template(home: Home, store: Store, caller: Caller, run_id: str, at: int | str | None) -> Template:
    run = store.views.get(run_id)
    if not caller.owns(run.owner):
        raise BadInput(f"run {run_id} belongs to {run.owner}, and a member may start only from their own")
    values = without_preparation_key(submitted_spec_of(store, run_id).to_json())
    try:
        step = Weights(home, store).choose(run_id, None if at is None else str(at))
    except (NoCheckpoint, BadInput) as error:
        raise BadInput(f"run {run_id} cannot be forked: {error}") from None
    values["checkpoint"]["from"] = f"{RUN_PREFIX}{run_id}@{step}"
    # A new run must not publish over its parent's model, nor carry the note about it.
    labels = {"name": f"{run.name[:190]}-fork", "tags": run.tags, "project": run.project}
    values |= labels | {"note": None, "publish": None}
    values = {key: value for key, value in values.items() if value}
    return Template(values, Origins(""), floors_follow_lr=True, step=step)


def require_same_data(home: Home, store: Store, run_id: str, caller: Caller) -> None:
    for change in changes_since(home, store, run_id, caller):
        if change.kind == "data":
            raise BadInput(
                f"the data of run {run_id} is not as it was: {change.message}. --allow-changed-data goes on"
            )


def plan_draft(
    template: Template,
    changes: Sequence[str] = (),
    vary: Sequence[str] = (),
    seeds: int = 1,
    paths: Sequence[PlacedPath] = (),
) -> DraftPlan:
    """Returns one run, or a sweep's members if anything is varied. No file is looked at."""

    def load(overrides: list[str]) -> tuple[Spec, dict[str, Any]]:
        return _changed(template, [*changes, *overrides])

    found = list(variations(load, vary, seeds, None, 0))
    if len(found) * len(repr(template.values) + repr(changes)) > MAX_DRAFTED_CHARS:
        raise SpecError.at((), "this sweep is too large for one request: `raytrain sweep` takes it")
    runs = []
    needed: dict[str, None] = {}
    for point, overrides, offset in found:
        spec, written = load(overrides)
        written = as_unicode(written) | {"name": spec.name}
        needed |= dict.fromkeys(setting.value for setting in _local_files(spec))
        _place(spec, paths)
        own = make_member(spec, point, offset, seeds) if len(found) > 1 else {}
        runs.append(DraftedRun(own, spec.to_json(), written))
    return DraftPlan(runs, list(needed), template.step)


def require_files(run: DraftedRun) -> None:
    for setting in _local_files(parse_spec(run.spec)):
        message = f"the service does not have {setting.value}: upload it, or give its whole path there"
        raise SpecError.at(setting.key, message)


def _changed(template: Template, changes: Sequence[str]) -> tuple[Spec, dict[str, Any]]:
    origins = Origins(template.origins.file, template.origins.lines)
    values = overridden(template.values, changes, origins)
    with origins.tracing():
        if template.floors_follow_lr:
            values = _with_scaled_floors(template.values, values, list(origins.overrides))
        return parse_submitted_spec(values), values


def _with_scaled_floors(old: dict[str, Any], new: dict[str, Any], changed: list[Key]) -> dict[str, Any]:
    inherited = [
        name
        for name in _FLOORS
        if (old.get("schedule") or {}).get(name) and not {("schedule",), ("schedule", name)} & set(changed)
    ]
    if not inherited:
        return new
    before = parse_spec(old)
    new_lr = parse_spec(new).optimizer.lr
    if not before.optimizer.lr or new_lr == before.optimizer.lr:
        return new
    ratio = new_lr / before.optimizer.lr
    floors = {name: float(f"{getattr(before.schedule, name) * ratio:.12g}") for name in inherited}
    return new | {"schedule": new["schedule"] | floors}


def _local_files(spec: Spec) -> Iterator[Setting]:
    """Yields the settings that name a file by a path which means something only on the user's machine."""
    for setting in settings_of(spec):
        is_tokenizer_file = setting.names is Names.TOKENIZER and setting.value.endswith(".json")
        names_a_file = setting.names is Names.DATA or is_tokenizer_file
        if names_a_file and not setting.value.startswith("/") and "://" not in setting.value:
            yield setting


def _place(spec: Spec, paths: Sequence[PlacedPath]) -> None:
    places = {(each.key, each.given): each.path for each in paths}
    for setting in settings_of(spec):
        if setting.names is not Names.NOTHING and isinstance(setting.value, str):
            path = places.get((dotted(setting.key), setting.value)) or places.get((None, setting.value))
            if path:
                setting.set(path)
