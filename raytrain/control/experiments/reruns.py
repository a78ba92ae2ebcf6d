"""Reruns: the spec that makes a run again, and what has changed since the run was made."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import islice
from pathlib import Path
from typing import Any

from raytrain.control.accounts.quotas import access_policy_for
from raytrain.control.models.forks import keep_preparations, preparations_of
from raytrain.control.models.provenance import corpora_of
from raytrain.control.specs import spec_of, submitted_spec_of
from raytrain.data.base_models import ModelOrigin
from raytrain.data.loading.plans import DataPlan
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.held_out_files import HeldOutFiles
from raytrain.data.sources.listing import list_files
from raytrain.data.sources.recipes import PREPARATION, Corpus, digest_file, digest_of
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.spec import Source, Spec, parse_spec
from raytrain.spec.loading import without_preparation_key
from raytrain.spec.sections.references import run_and_step
from raytrain.spec.sections.sources import OLD_PREPARATIONS
from raytrain.store import Store
from raytrain.types.provenance import Change
from raytrain.types.users import Caller
from raytrain.utils.formatting import some_of
from raytrain.utils.versions import library_versions

MAX_CHANGES = 20
# A written spec may have relative paths here, so a rerun takes these from the submitted spec.
_SECTIONS_WITH_PATHS = ("data", "eval", "stop", "logging")
_KEYS_WITH_PATHS = {
    "model": ("from", "factory", "patch", "inherited"),
    "optimizer": ("factory",),
    "loss": ("factory",),
    "checkpoint": ("from",),
    "distill": ("teacher",),
}


def rerun_spec(store: Store, run_id: str) -> dict[str, Any]:
    """Returns the spec of a rerun.

    It is the written spec wherever that still means the same, so that defaults follow an override.
    """
    submitted = submitted_spec_of(store, run_id).to_json()
    resolved = spec_of(store, run_id)
    written = _written_with_absolute_paths(store.runs.written_spec(run_id), submitted)
    values = without_preparation_key(written or submitted)
    _pin_hub_revisions(store, run_id, values["data"])
    if "from" in submitted["model"]:
        values["model"]["from"] = resolved.model.base
    if resolved.distill:
        values["distill"]["teacher"] = resolved.distill.teacher
    if resolved.train.pace:
        values["train"]["pace"] = resolved.to_json()["train"]["pace"]
    run = store.views.get(run_id)
    labels = {"name": run.name, "tags": run.tags, "project": run.project, "note": None, "publish": None}
    return {key: value for key, value in (values | labels).items() if value}


def _written_with_absolute_paths(written: Any, submitted: dict[str, Any]) -> dict[str, Any] | None:
    """Returns None if the result would not parse to the submitted spec."""
    values: dict[str, Any] = deepcopy(written)
    try:
        sections = [key for key in _SECTIONS_WITH_PATHS if values.get(key)]
        values |= {key: submitted[key] for key in ("name", *sections, "code") if key in submitted}
        for section, keys in _KEYS_WITH_PATHS.items():
            paths = {key: submitted[section][key] for key in keys if key in submitted.get(section, {})}
            if paths:
                values[section] = (values.get(section) or {}) | paths
        values["train"] = (values.get("train") or {}) | {"seed": submitted["train"]["seed"]}
        return values if parse_spec(values).to_json() == submitted else None
    except (BadInput, TypeError):  # A client may send anything as the written spec.
        return None


def _pin_hub_revisions(store: Store, run_id: str, data: dict[str, Any]) -> None:
    sources = []
    for section in ("sources", "validation", "test"):
        if isinstance(data.get(section), list):
            sources += data[section]
    for source, (_, _, corpus) in zip(sources, corpora_of(store, run_id), strict=False):
        if corpus.hub:
            source["revision"] = corpus.hub.revision


def changes_since(home: Home, store: Store, run_id: str, caller: Caller) -> list[Change]:
    """Lists what would differ in a rerun. It reads only the files that the caller may read."""
    access = access_policy_for(home, store, caller)
    spec = spec_of(store, run_id)
    changes = list(islice(_changed_sources(store, run_id, access), MAX_CHANGES))
    stored_plan = store.runs.data_plan(run_id)
    if stored_plan:
        plan = DataPlan.from_json(stored_plan)
        teacher = spec.distill.teacher if spec.distill else ""
        for folder, digest in ((spec.model.base or "", plan.base_model), (teacher, plan.teacher)):
            if folder.startswith("/") and _digest_of_model(folder, access) != digest:
                changes.append(Change("data", f"the model in {folder} has changed, or cannot be read"))
        changes += _changed_preparation(store, spec, plan)
    return changes + _changed_libraries(store, run_id)


def _changed_sources(store: Store, run_id: str, access: AccessPolicy | None) -> Iterator[Change]:
    held_out = HeldOutFiles(spec_of(store, run_id), access)
    for use, source, corpus in corpora_of(store, run_id):
        if not corpus.hub:  # A rerun reads a Hub dataset at the same commit.
            for message in _changed_files(source, corpus, access, held_out if use == "training" else None):
                yield Change("data", message)


def _changed_files(
    source: Source, corpus: Corpus, access: AccessPolicy | None, held_out: HeldOutFiles | None
) -> Iterator[str]:
    try:
        listing = list_files(source, access)
        read = set(held_out.without_them(source, listing)[0] if held_out else listing.files)
    except BadInput as error:
        yield str(error)
        return
    current = {file.path: file for file in listing.files}
    for pinned in corpus.files:
        file = current.pop(pinned.path, None)
        if not file:
            yield f"{pinned.path} is gone"
        elif file.stamp == pinned.stamp and not file.path.startswith("s3://"):
            continue
        elif file.size != pinned.size or digest_file(file.path) != pinned.digest:
            yield f"{pinned.path} has changed"
    for path, file in current.items():
        if file in read:
            yield f"{path} is new"


def _digest_of_model(folder: str, access: AccessPolicy | None) -> str | None:
    """Returns None if the model cannot be read."""
    try:
        if access and not access.may_read(folder):
            return None
        paths = list(ModelOrigin(folder).files().values())
    except BadInput:
        return None
    return digest_of([(Path(path).name, digest_file(str(path))) for path in paths])


def _changed_preparation(store: Store, spec: Spec, plan: DataPlan) -> list[Change]:
    """A rerun reads by the newest rules. The rerun of a fork is a fork too, and keeps its parent's rules."""
    data = parse_spec(without_preparation_key(spec.to_json())).data
    start = run_and_step(spec.checkpoint.start)
    if start and store.runs.exists(start[0]):
        parent_plan = DataPlan.from_json(store.runs.data_plan(start[0]))
        keep_preparations(data, spec_of(store, start[0]).data, parent_plan)
    before = preparations_of(spec.data, plan)
    versions = {
        source.name: before[section, source.name]
        for section, sources in data.sections.items()
        for source in sources
        if source.preparation is None and before.get((section, source.name), PREPARATION) != PREPARATION
    }
    if not versions:
        return []
    release = OLD_PREPARATIONS[min(versions.values())][0]
    message = (
        f"it read {some_of(list(versions))} by the rules of raytrain {release}. "
        "A rerun reads by the newest rules, so its tokens may differ"
    )
    return [Change("versions", message)]


def _changed_libraries(store: Store, run_id: str) -> list[Change]:
    environments = store.attempts.environments(run_id)
    if not environments:
        return []
    before = environments[-1].versions
    return [
        Change("versions", f"it ran with {name} {before[name]}, and the service has {version}")
        for name, version in library_versions().items()
        if before.get(name, version) != version
    ]
