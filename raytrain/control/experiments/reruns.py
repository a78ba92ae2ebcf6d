"""For making a run again: its spec, and what has changed since."""

from collections.abc import Iterator
from copy import deepcopy
from itertools import chain, islice
from pathlib import Path
from typing import Any

from raytrain.control.accounts.quotas import access_policy_of
from raytrain.control.models.provenance import corpora_of
from raytrain.control.specs import spec_of, submitted_spec_of
from raytrain.data.base_models import ModelOrigin
from raytrain.data.loading.plans import DataPlan
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.listing import list_files
from raytrain.data.sources.recipes import PREPARATION, Corpus, digest_file, digest_of
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.spec import Source, parse_spec
from raytrain.store import Store
from raytrain.types.provenance import Change
from raytrain.types.users import Caller
from raytrain.utils.versions import library_versions

MAX_CHANGES = 20
_WITH_PATHS = ("data", "eval", "stop", "logging", "code")
_KEYS_WITH_PATHS = {
    "model": ("from", "factory"),
    "optimizer": ("factory",),
    "loss": ("factory",),
    "checkpoint": ("from",),
}


def spec_again(store: Store, run_id: str) -> dict[str, Any]:
    """As it was written wherever that means the same, so that defaults follow a changed key."""
    submitted, resolved = submitted_spec_of(store, run_id).to_json(), spec_of(store, run_id)
    values = deepcopy(store.runs.written_spec(run_id))
    try:
        values |= {
            key: submitted[key]
            for key in ("name", *_WITH_PATHS)
            if values.get(key) or key in ("name", "code")
            if key in submitted
        }
        for section, keys in _KEYS_WITH_PATHS.items():
            if given := {key: submitted[section][key] for key in keys if key in submitted.get(section, {})}:
                values[section] = (values.get(section) or {}) | given
        values["train"] = (values.get("train") or {}) | {"seed": submitted["train"]["seed"]}
        is_same = parse_spec(values).to_json() == submitted
    except (BadInput, TypeError):  # a client may send anything as what was written
        is_same = False
    values, run = deepcopy(values if is_same else submitted), store.views.get(run_id)
    sections = (values["data"].get(key) for key in ("sources", "validation", "test"))
    sources = chain.from_iterable(each for each in sections if isinstance(each, list))
    for source, (_, _, corpus) in zip(sources, corpora_of(store, run_id), strict=False):
        source |= {"revision": corpus.hub.revision} if corpus.hub else {}
        source |= {} if corpus.preparation == PREPARATION else {"preparation": corpus.preparation}
    if "from" in submitted["model"]:
        values["model"]["from"] = resolved.model.base
    labels = {"name": run.name, "tags": run.tags, "project": run.project, "note": None, "publish": None}
    return {key: value for key, value in (values | labels).items() if value}


def changes_since(home: Home, store: Store, run_id: str, caller: Caller) -> list[Change]:
    access, spec = (
        access_policy_of(home, store, None if caller.is_admin else caller.name),
        spec_of(store, run_id),
    )
    found = (
        each for _, source, corpus in corpora_of(store, run_id) for each in _of_source(source, corpus, access)
    )
    changes = [Change("data", each) for each in islice(found, MAX_CHANGES)]
    base, plan = spec.model.base or "", store.runs.data_plan(run_id)
    if plan and base.startswith("/") and _weights_in(base, access) != DataPlan.from_json(plan).base_model:
        changes.append(Change("data", f"the model in {base} has changed, or cannot be read"))
    for last in store.attempts.environments(run_id)[-1:]:
        changes += (
            Change("versions", f"it ran with {name} {last.versions[name]}, and the service has {now}")
            for name, now in library_versions().items()
            if last.versions.get(name, now) != now
        )
    return changes


def _of_source(source: Source, corpus: Corpus, access: AccessPolicy | None) -> Iterator[str]:
    if corpus.hub:  # it is read at the same commit
        return
    try:
        now = {file.path: file for file in list_files(source, access).files}
    except BadInput as error:
        yield str(error)
        return
    for then in corpus.files:
        if not (file := now.pop(then.path, None)):
            yield f"{then.path} is gone"
        elif file.stamp == then.stamp and not file.path.startswith("s3://"):
            continue
        elif file.size != then.size or digest_file(file.path) != then.digest:
            yield f"{then.path} has changed"
    yield from (f"{path} is new" for path in now)


def _weights_in(folder: str, access: AccessPolicy | None) -> str | None:
    try:
        paths = list(ModelOrigin(folder).files().values()) if not access or access.may_read(folder) else []
    except BadInput:
        return None
    return digest_of([(Path(path).name, digest_file(str(path))) for path in paths])
