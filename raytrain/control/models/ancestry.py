"""The runs and the models that a run comes from, for people to read."""

from collections.abc import Iterator
from typing import Any

from raytrain.spec.sections.references import RUN_PREFIX, RunReference
from raytrain.store import Store
from raytrain.types.provenance import Ancestor
from raytrain.types.runs import TRAINING

MAX_ANCESTORS = 20
HUB = "https://huggingface.co"


def lineage_of(store: Store, run_id: str) -> list[Ancestor]:
    """Its own parents come first, and then those of the run that it starts from, and so on."""
    lineage: list[Ancestor] = []
    child: str | None = run_id
    while child and len(lineage) < MAX_ANCESTORS:
        of = None if child == run_id else store.views.get(child).name
        parents = list(_parents_in(store, store.runs.spec(child), of))
        lineage += parents
        child = next((each.run for each in parents if each.role != "teacher"), None)
    return lineage


def _parents_in(store: Store, spec: dict[str, Any], of: str | None) -> Iterator[Ancestor]:
    start = spec["checkpoint"].get("from")
    base = spec["model"].get("from")
    teacher = (spec.get("distill") or {}).get("teacher", "stored:")
    if not teacher.startswith("stored:"):  # A fork's stored teacher stands under its parent.
        yield _ancestor(store, "teacher", teacher, of)
    if start:
        yield _ancestor(store, "fork", start, of)
    elif base:
        yield _ancestor(store, "weights", base, of)


def _ancestor(store: Store, role: Any, name: str, of: str | None) -> Ancestor:
    if not name.startswith(RUN_PREFIX):
        is_on_the_hub = "/" in name and not name.startswith("/")
        url = f"{HUB}/{name.replace('@', '/tree/')}" if is_on_the_hub else None
        return Ancestor(role=role, name=name, of=of, url=url)
    reference = RunReference.parse(name)
    at = reference.at or "end"
    if not store.runs.exists(reference.name) or store.runs.kind(reference.name) != TRAINING:
        return Ancestor(role=role, name=f"{reference.name}, a run that was removed", of=of, at=at)
    run = store.views.get(reference.name)
    is_public = run.hub_private is False and str(run.hub_step) == at
    return Ancestor(
        role=role, name=run.name, of=of, at=at, run=run.id, url=run.hub_url if is_public else None
    )
