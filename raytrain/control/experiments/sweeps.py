"""Sweeps: checking and submitting all members at once, and reporting their ranking and cost."""

import math
from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any, NamedTuple

from raytrain.control.experiments.comparisons import trials_of
from raytrain.control.experiments.pipelines import PipelineActions, PlannedPipeline, PlannedStage
from raytrain.control.fitting.estimates import Timing, outlook
from raytrain.control.runs.admission import Admission
from raytrain.control.runs.overview import summary_of
from raytrain.control.runs.submissions import Submissions
from raytrain.control.specs import spec_of
from raytrain.custom_metrics import NAME as OWN_METRIC_NAME
from raytrain.errors import BadInput, Problem, SpecError
from raytrain.experiments.directions import direction_of, metric_of, why_undirected
from raytrain.experiments.halving import next_rung, share_trained
from raytrain.experiments.lengths import are_equally_long, length_of
from raytrain.experiments.ranking import (
    PREFERENCE_MEASURE,
    Incomparable,
    counted,
    is_contender,
    is_named,
    measure_of,
    ranked,
    score_of,
    sign_of,
)
from raytrain.experiments.runs import SEED_KEYS, ComparedRun
from raytrain.experiments.searching import as_overrides, label_of
from raytrain.experiments.trunks import Trunk, plan_trunks
from raytrain.home import Home
from raytrain.metrics import ALIASES, METRICS
from raytrain.spec import Spec, cost
from raytrain.spec.loading import parse_submitted_spec
from raytrain.spec.sections.references import awaited_run
from raytrain.spec.sections.sources import CLEANING_KEYS
from raytrain.store import Store
from raytrain.store.runs import JobSize, RequestKey
from raytrain.types.comparisons import name_of
from raytrain.types.provenance import Origin
from raytrain.types.runs import TRAINING
from raytrain.types.scores import CURVE_PREFIX, is_score_metric
from raytrain.types.sweeps import Best, Member, Sweep, SweepCost
from raytrain.types.users import Caller

_BY_VALIDATION = (None, "val_loss", "val_bpb")


class PlannedMember(NamedTuple):
    overrides: dict[str, Any]
    written: dict[str, Any]
    spec: Spec
    size: JobSize
    trunk: Trunk | None = None


class _Ranking(NamedTuple):
    groups: list[list[ComparedRun]]  # The best come first. Runs in one group differ only in their seeds.
    scores: dict[str, float]
    best: Best | None
    note: str | None  # why there is no best
    measure: str | None = None


class SweepActions:
    def __init__(self, home: Home, store: Store, submissions: Submissions) -> None:
        self._home = home
        self._store = store
        self._submissions = submissions
        self.pipelines = PipelineActions(home, store, submissions)

    def plan_members(
        self,
        members: Sequence[tuple[dict[str, Any], Any, dict[str, Any]]],
        halving: bool,
        owner: str,
        caller: Caller,
        metric: str | None = None,
        earlier: PlannedPipeline | None = None,
    ) -> list[PlannedMember]:
        """Checks every member, against the owner's quotas too, and plans which steps they share.

        Each member is given as its overrides, its spec, and its spec as it was written. `earlier` has
        the stages that the members share.
        """
        earlier = earlier or PlannedPipeline()
        check_direction(metric)
        if metric:
            metric = ALIASES.get(metric_of(metric), metric_of(metric))
        planned = []
        for overrides, values, written in members:
            try:
                given = parse_submitted_spec(values)
                earlier.name_by_id(given)
                spec = self._submissions.admitted(given, caller, planned=earlier.new_specs)
                _check_member(spec, halving, metric)
                self._submissions.lineage.verify_parent_checkpoint(spec)
                size = self._submissions.size_of(spec, earlier.new_specs)
            except SpecError as error:
                raise _for_member(error, overrides) from None
            planned.append(PlannedMember(overrides, written, spec, size))
        specs = [member.spec for member in planned]
        if halving and metric in _BY_VALIDATION:
            _require_one_validation(specs)
        admission = Admission(self._home, self._store, owner, caller)
        admission.check_new([member.size for member in planned], [spec.priority for spec in specs])
        if halving:
            return planned
        trunks = plan_trunks(specs)
        return [member._replace(trunk=trunk) for member, trunk in zip(planned, trunks, strict=True)]

    def cost_of(self, members: Sequence[PlannedMember], halving: bool) -> SweepCost:
        lengths = []
        for member in members:
            shared_steps = member.trunk.steps if member.trunk else 0
            lengths.append((member.spec, (member.size.last_step or 0) - shared_steps))
        seconds = self._estimate_seconds(lengths)
        if halving and seconds is not None:
            settings = {repr(_without_seeds(member.overrides)) for member in members}
            seconds *= share_trained(len(settings))
        return _cost(lengths, seconds)

    def _estimate_seconds(self, lengths: Sequence[tuple[Spec, int]]) -> float | None:
        """Returns None unless the speed of every member has been measured on this cluster."""
        machines = self._submissions.machines()
        speeds = Timing(self._store).speeds
        estimates = [
            (outlook(spec, machines, speeds), steps / spec.last_step if spec.has_a_last_step else 1.0)
            for spec, steps in lengths
            if spec.model.is_known
        ]
        if len(estimates) < len(lengths) or not all(estimate.is_measured for estimate, _ in estimates):
            return None
        if not all(estimate.seconds for estimate, _ in estimates):  # Epochs have yet to be counted.
            return None
        return sum((estimate.seconds or 0) * share for estimate, share in estimates)

    def submit(
        self,
        name: str,
        members: Sequence[PlannedMember],
        halving: bool,
        owner: str,
        caller: Caller,
        request: RequestKey | None,
        metric: str | None = None,
        origin: Origin | None = None,
        earlier: PlannedPipeline | None = None,
        at: float | None = None,
    ) -> str:
        earlier = earlier or PlannedPipeline()
        new: list[PlannedStage | PlannedMember] = [
            *(stage for stage in earlier.stages if stage.size),
            *members,
        ]
        sweeps = self._store.sweeps
        admission = Admission.measured(self._home, self._store, owner, caller)
        with self._store.transaction():
            existing = sweeps.made_by(request)
            if existing:
                return existing
            admission.check_new(
                [each.size for each in new if each.size], [each.spec.priority for each in new]
            )
            self.pipelines.create(earlier, owner, caller, origin or Origin(), at=at)
            sweep_id = sweeps.create(name, owner, halving, request, metric)
            run_ids = [self._create_run(member, owner, caller, origin) for member in members]
            self._store.runs.set_start_time(run_ids, at)
            for run_id, member in zip(run_ids, members, strict=True):
                sweeps.add_member(sweep_id, run_id, member.overrides)
                if member.trunk:
                    sweeps.wait_for(run_id, run_ids[member.trunk.parent], member.trunk.steps)
                elif halving:
                    first_rung = next_rung(member.spec.last_step, self._store.views.get(run_id).step)
                    sweeps.release(run_id, first_rung)
        return sweep_id

    def _create_run(self, member: PlannedMember, owner: str, caller: Caller, origin: Origin | None) -> str:
        origin = replace(origin or Origin(), overrides=as_overrides(member.overrides))
        return self._submissions.create(
            member.spec, member.written, member.size, owner, caller, request=None, origin=origin
        )

    def describe(self, sweep_id: str) -> Sweep:
        """Returns the sweep with its members, the best first, and with its cost so far."""
        store = self._store
        with store.snapshot():
            summary = summary_of(store, store.sweeps.get(sweep_id))
            trials = trials_of(store, store.sweeps.members(sweep_id))
            runs = {run.id: run for run in store.views.search(sweep=sweep_id)}
            trained = [run.id for run in runs.values() if run.kind == TRAINING]
            lengths = [(spec_of(store, run_id), store.attempts.own_steps(run_id)) for run_id in trained]
        try:
            ranking = _rank(trials, summary.metric)
        except Incomparable as refusal:
            ranking = _Ranking(
                [trials], scores={}, best=None, note=f"the members cannot be ranked: {refusal}"
            )
        if ranking.measure == PREFERENCE_MEASURE:  # Its views take no metric for the validation loss.
            summary = replace(summary, metric=ranking.measure)
        members = [
            Member(**vars(runs[trial.id]), overrides=trial.overrides, score=ranking.scores.get(trial.id))
            for group in ranking.groups
            for trial in group
        ]
        spent = _cost(lengths, seconds=sum(trial.seconds for trial in trials))
        if not trained:  # Of commands, only the steps are known.
            steps = sum(run.step for run in runs.values())
            spent = replace(spent, runs=len(runs), steps=steps, steps_alone=steps)
        return Sweep(
            **vars(summary),
            runs=members,
            best=ranking.best,
            note=ranking.note,
            cost=spent,
        )


def _for_member(error: SpecError, overrides: dict[str, Any]) -> SpecError:
    label = label_of(overrides)
    return SpecError([Problem(problem.key, f"{problem.message} (for {label})") for problem in error.problems])


def _rank(trials: list[ComparedRun], metric: str | None) -> _Ranking:
    measure = measure_of(trials, metric)
    groups = ranked(trials, measure)
    # Lower is better for a sort key. A score has the metric's own sign again.
    sort_keys = {trial.id: score_of(trial, measure) for trial in trials}
    scores = {run_id: sign_of(measure) * key for run_id, key in sort_keys.items() if math.isfinite(key)}
    ordered = sorted(counted(groups[0]), key=lambda trial: sort_keys[trial.id])
    best = _best(ordered, groups[0], scores)
    if not best:
        return _Ranking(groups, scores, None, note=f"no setting has a {name_of(measure)}")
    return _Ranking(groups, scores, replace(best, caution=_caution(groups, measure)), None, measure)


def _caution(groups: list[list[ComparedRun]], measure: str) -> str | None:
    """Says what keeps the best from being the fair winner, other than noise."""
    finished = [trial for group in groups if is_contender(group, measure) for trial in counted(group)]
    if finished and not are_equally_long(finished):
        return f"The members are of unequal length: {length_of(finished)}."
    if not finished and all(trial.state.is_final for group in groups for trial in group):
        return f"No setting reached its end with a {name_of(measure)} for each of its seeds."
    return None


def _best(ordered: list[ComparedRun], group: list[ComparedRun], scores: dict[str, float]) -> Best | None:
    scored = [trial for trial in ordered if trial.id in scores]
    if not scored:
        return None
    losses = [trial.val_loss for trial in scored if trial.val_loss is not None]
    return Best(
        id=scored[0].id,
        name=scored[0].name,
        overrides=_without_seeds(scored[0].overrides),
        val_loss=fmean(losses) if losses else None,
        runs=[trial.id for trial in group],
        score=fmean(scores[trial.id] for trial in scored),
    )


def _without_seeds(overrides: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in overrides.items() if key not in SEED_KEYS}


def _cost(lengths: Sequence[tuple[Spec, int]], seconds: float | None) -> SweepCost:
    """`lengths` has each member's spec, and the steps that the member trains itself."""
    alone = [(spec, spec.last_step if spec.has_a_last_step else steps) for spec, steps in lengths]
    return SweepCost(
        runs=len(lengths),
        steps=sum(steps for _, steps in lengths),
        steps_alone=sum(steps for _, steps in alone),
        tokens=sum(steps * spec.tokens_per_step for spec, steps in lengths),
        flops=sum(steps * cost.flops_per_step(spec) for spec, steps in lengths),
        flops_alone=sum(steps * cost.flops_per_step(spec) for spec, steps in alone),
        seconds=seconds,
    )


def _check_member(spec: Spec, halving: bool, metric: str | None) -> None:
    if spec.is_endless:
        raise SpecError.at(
            ("train",), "a member of a sweep needs an end: train.steps, train.time or stop.steps"
        )
    if halving and (spec.train.time or spec.train.epochs):
        raise SpecError.at(("train",), "halving goes by steps: give train.steps or train.tokens")
    if halving and awaited_run(spec.checkpoint.start):
        raise SpecError.at(("checkpoint", "from"), "halving goes by steps, so that run must be over first")
    if spec.publish:
        raise SpecError.at(("publish",), "a sweep publishes nothing: publish its best run afterwards")
    if halving and metric in _BY_VALIDATION and not spec.data.validation:
        raise SpecError.at(("data", "validation"), "halving goes by the validation loss")
    if metric in ("test_loss", "test_bpb"):
        if not spec.data.test:
            raise SpecError.at(("data", "test"), f"the sweep ranks by {metric}, so it needs test data")
    elif metric and metric not in _BY_VALIDATION and not _may_log(spec, metric):
        labels = [spec.eval.label_of(task.name) for task in spec.eval.tasks] if spec.eval else []
        last_part = metric.rpartition("/")[2]
        score_names = [f"{CURVE_PREFIX}{label}/{last_part}" for label in labels if is_score_metric(last_part)]
        if not any(is_named(metric, name) for name in score_names):
            raise SpecError.at(
                ("eval",),
                f'the sweep ranks by "{metric}", which is no metric that the runs log, and no '
                "TASK/METRIC of eval.tasks, such as arc_easy/acc",
            )


def _may_log(spec: Spec, metric: str) -> bool:
    """A run's own code may log any name, which shows only once it runs."""
    return metric.partition("/")[0] in METRICS or bool(spec.code and OWN_METRIC_NAME.fullmatch(metric))


def check_direction(metric: str | None) -> None:
    """A sweep that could not be ranked is refused before it trains."""
    if metric and not direction_of(metric) and not is_score_metric(metric.rpartition("/")[2]):
        raise BadInput(why_undirected(metric))


def _require_one_validation(specs: Sequence[Spec]) -> None:
    """Members that turn out to be scored on different text cannot be halved, and would all train."""

    def validation_data(spec: Spec) -> object:
        sources = spec.data.validation_sources or spec.data.sources
        shares = None if spec.data.validation_sources else (spec.data.validation, spec.data.test_share)
        of_training = {"weight", "name", "shuffle_window", *CLEANING_KEYS}
        return shares, [source.model_dump(exclude=of_training) for source in sources]

    if any(validation_data(spec) != validation_data(specs[0]) for spec in specs):
        raise BadInput("halving needs the same validation data for all members: list it in data.validation")
    if len({spec.data.validation_bytes for spec in specs}) > 1:
        raise BadInput(
            "halving needs the same validation data for all members: give one data.validation_bytes"
        )
    if len({(spec.train.eval_batches or 0) * spec.tokens_per_step for spec in specs}) > 1:
        raise BadInput(
            "halving needs the same validation data for all members, and train.eval_batches gives them "
            "different amounts: limit it with data.validation_bytes instead"
        )
