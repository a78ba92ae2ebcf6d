"""Evaluations, and any run's scores."""

from typing import Annotated, Any

from fastapi import APIRouter, Header, Query
from pydantic import Field

from raytrain.control.models.scores import scores_of
from raytrain.control.models.written_answers import answers_of, chosen_score
from raytrain.control.runs.submissions import Submissions
from raytrain.evaluation.tasks import MAX_ITEMS
from raytrain.server.auth.access import MEMBER, OWNER, RunId, Seen, Who
from raytrain.server.routes.commands import After
from raytrain.server.schemas import Owned
from raytrain.store import Store
from raytrain.types.runs import Run, RunDetail
from raytrain.types.scores import Scores, WrittenAnswers

MAX_LISTED = 20


class NewEvaluation(Owned):
    spec: dict[str, Any]  # `models`, `steps` and `cpu`, with the keys of a spec's `eval`
    after: After = Field(default_factory=list)


def evaluation_routes(store: Store, submissions: Submissions) -> APIRouter:
    router = APIRouter(tags=["models"])

    @router.post("/evaluations", status_code=201, **MEMBER)
    def submit_evaluation(
        body: NewEvaluation,
        caller: Who,
        idempotency_key: Annotated[str | None, Header(max_length=200)] = None,
    ) -> RunDetail:
        owner = body.owner_for(caller)
        return store.views.detail(submissions.evaluate(body.spec, owner, idempotency_key, caller, body.after))

    @router.get("/runs/{run}/scores", **MEMBER)
    def scores(run_id: RunId, seen: Seen) -> Scores:
        """An evaluation's results so far, or every score of a run's own steps."""
        with store.snapshot():
            return seen.scores(run_id, scores_of(store, run_id))

    @router.get("/runs/{run}/answers", **OWNER)
    def answers(
        run_id: RunId,
        caller: Who,
        task: str | None = None,
        model: str | None = None,
        step: int | None = None,
        wrong: bool = False,
        offset: Annotated[int, Query(ge=0, le=MAX_ITEMS)] = 0,
        limit: Annotated[int, Query(ge=1, le=MAX_ITEMS)] = MAX_ITEMS,
    ) -> WrittenAnswers:
        """What the model wrote for each item of one score. With `wrong`, only for those that it missed."""
        with store.snapshot():
            chosen = chosen_score(store, run_id, task, model, step)
            part = slice(offset, offset + limit)
            return answers_of(store, run_id, chosen, caller, only_wrong=wrong, part=part)

    @router.get("/runs/{run}/evaluations", **MEMBER)
    def evaluations(run_id: RunId, seen: Seen) -> list[Run]:
        """The newest 20 evaluations that score this run's model."""
        return seen.runs(store.views.evaluations_of(run_id, MAX_LISTED))

    return router
