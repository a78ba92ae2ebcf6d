"""Finding runs, labelling them, and what made each."""

from dataclasses import replace
from typing import Annotated, Any

from fastapi import APIRouter, Query, Response
from pydantic import AfterValidator, Field

from raytrain.control.experiments import reruns
from raytrain.control.experiments.diffs import diff_of
from raytrain.control.models import provenance
from raytrain.control.runs.code import as_tar, code_of, files_of
from raytrain.control.runs.searches import condition_of, key_of, keys_in
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.server.auth.access import MEMBER, OWNER, RunId, Seen, Who
from raytrain.server.schemas import Body, Position, json_answer
from raytrain.spec.loading import BLANK_LABEL
from raytrain.spec.values import MAX_NAME_LENGTH, MAX_TAGS, Name, Tags, Text
from raytrain.store import Store
from raytrain.store.searching import Condition, Search
from raytrain.types.lifecycle import State
from raytrain.types.provenance import Change, Code, Diff, Provenance
from raytrain.types.runs import Run
from raytrain.types.searches import Found, Keys

Several = Annotated[list[Text] | None, Query(max_length=30)]
Moment = Annotated[float | None, Query(allow_inf_nan=False)]


def _visible(label: str) -> str:
    if label.isspace():
        raise ValueError(BLANK_LABEL)
    return label


Label = Annotated[Name, AfterValidator(_visible)]


class Labels(Body):
    """What is left out stays, and null removes a note or a project."""

    name: Label | None = None
    note: Text | None = None
    project: Label | None = None
    add_tags: Annotated[list[Label], Field(max_length=MAX_TAGS)] = Field(default_factory=list)
    remove_tags: Tags = Field(default_factory=list)


def notebook_routes(home: Home, store: Store) -> APIRouter:
    router = APIRouter(tags=["runs"])

    @router.get("/runs:search", response_model=Found, **MEMBER)
    def search_runs(
        seen: Seen,
        text: Annotated[str, Query(max_length=200)] = "",
        state: Annotated[list[State] | None, Query()] = None,
        tag: Several = None,
        where: Several = None,
        name: Annotated[str | None, Query(max_length=2 * MAX_NAME_LENGTH)] = None,
        project: Name | None = None,
        owner: Name | None = None,
        since: Moment = None,
        until: Moment = None,
        sort: Several = None,
        column: Several = None,
        limit: Position | None = None,
        offset: Position = 0,
    ) -> Response:
        """`where` is as in `optimizer.lr>1e-3`. A `sort` key that starts with - descends."""
        conditions = [condition_of(store, each) for each in where or ()]
        for key, operator, value in (
            ("name", "=", name),
            ("created_at", ">=", since),
            ("created_at", "<", until),
        ):
            conditions += [] if value is None else [Condition(key_of(store, key), operator, value)]
        for key, exactly in (("project", project), ("owner", owner)):
            for operator in () if exactly is None else ("<=", ">="):  # so that * is no pattern
                conditions.append(Condition(key_of(store, key), operator, exactly))
        order = [(key_of(store, each.removeprefix("-")), each.startswith("-")) for each in sort or ()]
        wanted = Search(conditions, state or (), tag or (), text.split(), order)
        columns = {key: key_of(store, key) for key in column or ()}
        found = store.searching.find(wanted, columns, limit, offset, seen.veil)
        return json_answer(Found(found.total, seen.runs(found.runs)))

    @router.get("/runs:keys", **MEMBER)
    def search_keys() -> Keys:
        """The columns, tags and projects that a search can go by."""
        return keys_in(store)

    @router.patch("/runs/{run}", **OWNER)
    def label(run_id: RunId, body: Labels) -> Run:
        """Changes its name, its note, its project or its tags."""
        with store.transaction():
            run = store.views.get(run_id)
            run = replace(run, **body.model_dump(include={"note", "project"}, exclude_unset=True))
            tags = [
                each for each in dict.fromkeys([*run.tags, *body.add_tags]) if each not in body.remove_tags
            ]
            if len(tags) > MAX_TAGS:
                raise BadInput(f"a run has {MAX_TAGS} tags at most")
            store.runs.set_labels(run_id, body.name or run.name, tags, run.note, run.project)
            if body.name not in (None, run.name):
                store.history.add_event(run_id, "renamed", f"from {run.name}")
            store.archiving.note_change(run_id)
        return store.views.get(run_id)

    @router.get("/runs/{run}/provenance", **MEMBER)
    def run_provenance(run_id: RunId, seen: Seen) -> Provenance:
        return seen.provenance(run_id, provenance.of(home, store, run_id))

    @router.get("/runs/{run}/code", **OWNER)
    def run_code(run_id: RunId) -> Code:
        """The names of its code's files, with a command's commit and uncommitted diff."""
        return code_of(home, store, run_id)

    @router.get("/runs/{run}/code/tar", response_class=Response, **OWNER)
    def run_code_as_tar(run_id: RunId) -> Response:
        return Response(as_tar(files_of(home, store, run_id).files), media_type="application/x-tar")

    @router.get("/diff", **MEMBER)
    def diff(a: str, b: str, caller: Who, seen: Seen) -> Diff:
        """How two runs differ. A sweep stands for its first member. Code is shown only to its owner."""
        first, second = (store.run_ids_of([each], caller.name)[0] for each in (a, b))
        return diff_of(home, store, seen, first, second)

    @router.get("/runs/{run}/changes", **MEMBER)
    def changes(run_id: RunId, caller: Who, seen: Seen) -> list[Change]:
        """How its files and the service's libraries differ now, as far as the caller may read them."""
        seen.require_repeatable(run_id)
        return reruns.changes_since(home, store, run_id, caller)

    @router.get("/runs/{run}/recipe", **MEMBER)
    def recipe(run_id: RunId, seen: Seen) -> dict[str, Any]:
        """A spec that makes the run again: as it was written, with its paths and its revisions on the Hub."""
        return seen.recipe(run_id, reruns.rerun_spec(store, run_id))

    return router
