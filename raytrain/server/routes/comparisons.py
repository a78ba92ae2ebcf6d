"""Comparisons and scaling fits."""

from contextlib import suppress
from dataclasses import replace
from typing import Annotated

from fastapi import APIRouter, Query

from raytrain.control.accounts.privacy import Viewer
from raytrain.control.experiments.comparisons import differences_of, trials_of
from raytrain.control.experiments.zooming import Axis, zoomed_curve
from raytrain.control.runs.overview import summary_of
from raytrain.errors import BadInput, NotFound
from raytrain.experiments.comparing import compare
from raytrain.experiments.halving import final_winner
from raytrain.experiments.runs import ComparedRun
from raytrain.metrics import is_score
from raytrain.server.auth.access import MEMBER, Seen, Who
from raytrain.spec.values import Count, Name
from raytrain.store import Store
from raytrain.types.comparisons import MAX_METRICS, MAX_RUNS, ComparedSweep, Comparison, Fit

POINTS = 200
References = Annotated[list[str], Query(description=f"Runs or sweeps, with {MAX_RUNS:,} runs at most.")]
Metrics = Annotated[
    list[Name] | None, Query(max_length=MAX_METRICS, description="A column for each. The first ranks.")
]
Place = Annotated[float | None, Query(allow_inf_nan=False)]
Flops = Annotated[float | None, Query(ge=1e6, le=1e30, allow_inf_nan=False)]


def compare_routes(store: Store) -> APIRouter:
    router = APIRouter(tags=["experiments"])

    def trials(references: list[str], seen: Viewer) -> list[ComparedRun]:
        ids = store.run_ids_of(references, seen.caller.name) if len(references) <= MAX_RUNS else references
        if not 0 < len(ids) <= MAX_RUNS:
            raise BadInput(f"give 1 to {MAX_RUNS:,} runs; these are {len(ids):,}")
        return seen.trials(trials_of(store, ids))

    @router.get("/comparison", **MEMBER)
    def comparison(
        run: References,
        caller: Who,
        seen: Seen,
        metric: Metrics = None,
        x: Axis = "tokens",
        x_from: Place = None,
        x_to: Place = None,
    ) -> Comparison:
        """The settings that differ, the scores, the curves and a verdict. A sweep has its own `metric`.

        The curves have finer points from `x_from` to `x_to`, along `x`.
        """
        found = trials(run, seen)
        by_id = {each.id: each for each in found}
        summary = None
        if len(run) == 1:
            with suppress(NotFound):
                summary = summary_of(store, store.sweeps.get(store.sweeps.resolve(run[0], caller.name)))
        sweeps_metric = [summary.metric] if summary and summary.metric else []
        compared = compare(
            found,
            lambda run_id: seen.curve(run_id, zoomed_curve(store, by_id[run_id], POINTS, x, x_from, x_to)),
            is_one_sweep=len(run) == 1,
            metrics=metric or sweeps_metric,
            winner_id=final_winner(found, summary.metric) if summary and summary.halving else None,
        )
        if summary:
            sweep = ComparedSweep(summary.id, summary.name, summary.owner, summary.state)
            compared = replace(compared, sweep=sweep)
        if is_score(compared.measure) and compared.verdict.kind != "refused":
            compared = replace(compared, differences=differences_of(store, compared))
        return compared

    @router.get("/fit", **MEMBER)
    def scaling_fit(
        run: References,
        seen: Seen,
        parameters: Count | None = None,
        tokens: Count | None = None,
        compute: Flops = None,
    ) -> Fit:
        """A scaling law. `parameters` and `tokens` ask for a run's loss, and `compute` for the best size."""
        from raytrain.experiments.scaling import fit

        if (parameters is None) != (tokens is None):
            raise BadInput("a prediction takes both parameters and tokens")
        found = trials(run, seen)
        commands = [each.id for each in found if each.is_command]
        if commands:
            raise BadInput(f"run {commands[0]} is a command, whose parameters and tokens are not known")
        return fit(found, (parameters, tokens) if parameters and tokens else None, compute)

    return router
