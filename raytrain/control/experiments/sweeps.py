"""Sweeps: taking one in as a whole, and saying how it stands."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from raytrain.control.experiments.comparisons import trials_of
from raytrain.control.fitting.estimates import Timing, outlook
from raytrain.control.fitting.resources import job_size
from raytrain.control.runs.actions import RunActions
from raytrain.control.runs.admission import Admission
from raytrain.control.runs.overview import summary_of
from raytrain.control.specs import spec_of
from raytrain.errors import BadInput, Problem, SpecError
from raytrain.experiments.halving import next_rung, share_trained
from raytrain.experiments.ranking import (
    ComparedRun,
    Incomparable,
    counted,
    is_named,
    measure_of,
    ranked,
    score_of,
    sign_of,
)
from raytrain.experiments.searching import as_overrides, label_of
from raytrain.experiments.trunks import Trunk, plan_trunks
from raytrain.home import Home
from raytrain.spec import Spec, cost
from raytrain.spec.loading import parse_submitted_spec
from raytrain.store import Store
from raytrain.store.runs import JobSize, RequestKey
from raytrain.types.provenance import Origin
from raytrain.types.scores import CURVE_PREFIX, SCORE_METRICS
from raytrain.types.sweeps import Best, Member, Sweep, SweepCost
from raytrain.types.users import Caller

_BY_VALIDATION = (None, "val_loss", "val_bpb")


class PlannedMember(NamedTuple):
    overrides: dict[str, Any]
    written: dict[str, Any]
    spec: Spec
    size: JobSize
    trunk: Trunk | None


class SweepActions:
    def __init__(self, home: Home, store: Store, control: RunActions) -> None:
        self._home, self._store, self._control = home, store, control

    def candidates(
        self,
        members: Sequence[tuple[dict[str, Any], Any, dict[str, Any]]],
        halving: bool,
        owner: str,
        caller: Caller,
        metric: str | None = None,
    ) -> list[PlannedMember]:
        """Every member is checked, against the owner's limits too."""
        machines, checked = self._control.machines(), []
        for overrides, values, written in members:
            try:
                spec = self._control.admitted(parse_submitted_spec(values), caller)
                _check_member(spec, halving, metric)
                self._control.lineage.check_whole(spec)
                checked.append((overrides, written, spec, job_size(spec, machines, resolve=False)))
            except SpecError as error:
                problems = [
                    Problem(p.key, f"{p.message} (for {label_of(overrides)})") for p in error.problems
                ]
                raise SpecError(problems) from None
        specs = [spec for _, _, spec, _ in checked]
        if halving and metric in _BY_VALIDATION:
            _require_one_validation(specs)
        admission = Admission(self._home, self._store, owner, caller)
        admission.check_new([size for *_, size in checked], [spec.priority for spec in specs])
        trunks = [None] * len(specs) if halving else plan_trunks(specs)
        return [PlannedMember(*each, trunk) for each, trunk in zip(checked, trunks, strict=True)]

    def cost_of(self, candidates: Sequence[PlannedMember], halving: bool) -> SweepCost:
        shared = [each.trunk.steps if each.trunk else 0 for each in candidates]
        lengths = [
            (each.spec, each.spec.last_step - done) for each, done in zip(candidates, shared, strict=True)
        ]
        machines, speeds = self._control.machines(), Timing(self._store).speeds
        ahead = [
            (outlook(spec, machines, speeds), steps / spec.last_step)
            for spec, steps in lengths
            if spec.model.is_known
        ]
        is_timed = len(ahead) == len(lengths) and all(each.is_measured for each, _ in ahead)
        seconds = sum((each.seconds or 0) * share for each, share in ahead)
        if halving:
            seconds *= share_trained(len({repr(_without_seeds(each.overrides)) for each in candidates}))
        return _cost(lengths, seconds if is_timed else None)

    def submit(
        self,
        name: str,
        candidates: Sequence[PlannedMember],
        halving: bool,
        owner: str,
        caller: Caller,
        request: RequestKey | None,
        metric: str | None = None,
        origin: Origin | None = None,
    ) -> str:
        sweeps, admission = self._store.sweeps, Admission(self._home, self._store, owner, caller)
        admission.measure()
        with self._store.transaction():
            if earlier := sweeps.made_by(request):
                return earlier
            admission.check_new(
                [each.size for each in candidates], [each.spec.priority for each in candidates]
            )
            sweep_id = sweeps.create(name, owner, halving, request, metric)
            ids = [
                self._control.create(
                    each.spec,
                    each.written,
                    each.size,
                    owner,
                    caller,
                    None,
                    replace(origin or Origin(), overrides=as_overrides(each.overrides)),
                )
                for each in candidates
            ]
            for run_id, each in zip(ids, candidates, strict=True):
                sweeps.add_member(sweep_id, run_id, each.overrides)
                if each.trunk:
                    sweeps.wait_for(run_id, ids[each.trunk.parent], each.trunk.steps)
                elif halving:
                    sweeps.release(run_id, next_rung(each.spec.last_step, self._store.views.get(run_id).step))
        return sweep_id

    def described(self, sweep_id: str) -> Sweep:
        store = self._store
        with store.snapshot():
            summary, trials = (
                summary_of(store, store.sweeps.get(sweep_id)),
                trials_of(store, store.sweeps.members(sweep_id)),
            )
            runs = {run.id: run for run in store.views.search(sweep=sweep_id)}
            lengths = [(spec_of(store, run.id), store.attempts.own_steps(run.id)) for run in runs.values()]
        scores: dict[str, float] = {}
        try:
            groups, note = ranked(trials, measure := measure_of(trials, summary.metric)), None
            found = {each.id: score_of(each, measure) for each in trials}
            scores = {run: sign_of(measure) * score for run, score in found.items() if math.isfinite(score)}
            best = _best(sorted(counted(groups[0]), key=lambda each: found[each.id]), groups[0], scores)
        except Incomparable as refusal:
            groups, note, best = [trials], f"the members cannot be ranked: {refusal}", None
        members = [
            Member(**vars(runs[each.id]), overrides=each.overrides, score=scores.get(each.id))
            for group in groups
            for each in group
        ]
        note = note or (None if best else "no member has a validation loss")
        return Sweep(
            **vars(summary),
            runs=members,
            best=best,
            note=note,
            cost=_cost(lengths, sum(e.seconds for e in trials)),
        )


def _best(ordered: list[ComparedRun], group: list[ComparedRun], scores: dict[str, float]) -> Best | None:
    if not (scored := [each for each in ordered if each.id in scores]):
        return None
    first, losses = scored[0], [each.val_loss for each in scored if each.val_loss is not None]
    return Best(
        first.id,
        first.name,
        _without_seeds(first.overrides),
        fmean(losses) if losses else None,
        [each.id for each in group],
        fmean(scores[each.id] for each in scored),
    )


def _without_seeds(overrides: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if key not in ("train.seed", "data.seed")}


def _cost(lengths: Sequence[tuple[Spec, int]], seconds: float | None) -> SweepCost:
    return SweepCost(
        runs=len(lengths),
        steps=sum(steps for _, steps in lengths),
        steps_alone=sum(spec.last_step for spec, _ in lengths),
        tokens=sum(steps * spec.tokens_per_step for spec, steps in lengths),
        flops=sum(steps * cost.flops_per_step(spec) for spec, steps in lengths),
        flops_alone=sum(spec.last_step * cost.flops_per_step(spec) for spec, _ in lengths),
        seconds=seconds,
    )


def _check_member(spec: Spec, halving: bool, metric: str | None) -> None:
    if spec.is_endless:
        raise SpecError.at(("train",), "a member of a sweep needs an end: train.steps, or stop.steps")
    if spec.publish:
        raise SpecError.at(("publish",), "a sweep publishes nothing: publish its best run afterwards")
    if halving and metric in _BY_VALIDATION and not spec.data.validation:
        raise SpecError.at(("data", "validation"), "halving goes by the validation loss")
    if metric in ("test_loss", "test_bpb"):
        if not spec.data.test:
            raise SpecError.at(("data", "test"), f"the sweep ranks by {metric}, so it needs test data")
    elif metric and metric not in _BY_VALIDATION:
        labels = [spec.eval.label_of(task) for task in spec.eval.tasks] if spec.eval else []
        if not any(
            is_named(metric, f"{CURVE_PREFIX}{label}/{name}") for label in labels for name in SCORE_METRICS
        ):
            raise SpecError.at(
                ("eval",),
                f'the sweep ranks by "{metric}", which is no TASK/METRIC of eval.tasks, such as arc_easy/acc',
            )


def _require_one_validation(specs: Sequence[Spec]) -> None:
    def scored(spec: Spec) -> object:
        sources = spec.data.validation_sources or spec.data.sources
        share = None if spec.data.validation_sources else spec.data.validation
        return share, [source.model_dump(exclude={"weight", "name", "shuffle_window"}) for source in sources]

    if any(scored(spec) != scored(specs[0]) for spec in specs):
        raise BadInput("halving needs the same validation data for all members: list it in data.validation")
