"""Checks a pipeline's stages together, and queues all of them or none. An unchanged stage is reused."""

import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from raytrain.control.experiments.stage_reuse import earlier_run_of, stage_key
from raytrain.control.models.publishing import publish_as_specified
from raytrain.control.runs import dependencies
from raytrain.control.runs.admission import Admission
from raytrain.control.runs.submissions import Submissions
from raytrain.errors import SpecError
from raytrain.experiments.pipelines import StageSpec, blaming_stage, order_of, parse_stage, stages_named
from raytrain.home import Home
from raytrain.spec import Spec
from raytrain.spec.sections.references import RunReference
from raytrain.store import Store
from raytrain.store.runs import JobSize
from raytrain.types.provenance import Origin
from raytrain.types.users import Caller

GivenStage = tuple[dict[str, Any], dict[str, Any]]  # its spec, and that as it was written


@dataclass(frozen=True)
class PlannedStage:
    run_id: str
    spec: StageSpec
    written: dict[str, Any]
    key: str | None  # None if its files are not there yet, so that it is never reused
    size: JobSize | None  # None if an earlier run is reused


class PlannedPipeline:
    def __init__(self) -> None:
        self.stages: list[PlannedStage] = []

    @property
    def new_specs(self) -> dict[str, Spec]:
        """Of the training runs that it will make, by their ids."""
        new = (stage for stage in self.stages if stage.size)
        return {stage.run_id: stage.spec for stage in new if isinstance(stage.spec, Spec)}

    def name_by_id(self, spec: StageSpec) -> None:
        """Changes the spec, so that it names the runs of these stages."""
        ids = {stage.spec.name: stage.run_id for stage in self.stages}
        for setting in stages_named(spec, list(ids)):
            reference = RunReference.parse(setting.value)
            setting.set(str(reference._replace(name=ids[reference.name])))


class PipelineActions:
    def __init__(self, home: Home, store: Store, submissions: Submissions) -> None:
        self._home = home
        self._store = store
        self._submissions = submissions
        self._locks: defaultdict[str, threading.Lock] = defaultdict(threading.Lock)

    def lock_of(self, owner: str) -> threading.Lock:
        """Hold it from planning to creating, or two submits of one file would both make its stages."""
        return self._locks[owner]

    def submit(
        self,
        given: Sequence[GivenStage],
        owner: str,
        caller: Caller,
        hub_token: str | None,
        after: Sequence[str],
        origin: Origin,
        at: float | None = None,
    ) -> list[PlannedStage]:
        earlier_runs = dependencies.resolve(self._store, after, caller)
        with self.lock_of(owner):
            pipeline = self.plan(given, owner, caller, has_files=not after, may_publish=bool(hub_token))
            admission = Admission.measured(self._home, self._store, owner, caller)
            with self._store.transaction():
                new = [stage for stage in pipeline.stages if stage.size]
                if new:
                    sizes = [stage.size for stage in new if stage.size]
                    admission.check_new(sizes, [stage.spec.priority for stage in new])
                self.create(pipeline, owner, caller, origin, earlier_runs, at)
                for stage in pipeline.stages:
                    if isinstance(stage.spec, Spec) and hub_token and not self._is_published(stage):
                        publish_as_specified(self._home, self._store, stage.run_id, stage.spec, hub_token)
        return pipeline.stages

    def plan(
        self,
        given: Sequence[GivenStage],
        owner: str,
        caller: Caller,
        *,
        has_files: bool = True,
        may_publish: bool = False,
    ) -> PlannedPipeline:
        specs = []
        for values, _ in given:
            with blaming_stage(str(values.get("name"))[:200]):
                specs.append(parse_stage(values))
        pipeline = PlannedPipeline()
        for index in order_of(specs):
            spec = specs[index]
            with blaming_stage(spec.name):
                if isinstance(spec, Spec) and spec.publish and not may_publish:
                    raise SpecError.at(("publish",), "needs your Hub token, and no sweep publishes")
                pipeline.name_by_id(spec)
                pipeline.stages.append(
                    self._planned(spec, given[index][1], pipeline, owner, caller, has_files)
                )
        return pipeline

    def _planned(
        self,
        given: StageSpec,
        written: dict[str, Any],
        pipeline: PlannedPipeline,
        owner: str,
        caller: Caller,
        has_files: bool,
    ) -> PlannedStage:
        planned = pipeline.new_specs
        spec: StageSpec
        if isinstance(given, Spec):
            spec = self._submissions.admitted(
                given.model_copy(deep=True), caller, has_files=has_files, planned=planned
            )
        else:
            spec = self._submissions.admitted_evaluation(given, caller, has_files=has_files, planned=planned)
        key = stage_key(self._home, self._store, given, spec, caller) if has_files else None
        earlier = key and earlier_run_of(self._home, self._store, spec, key, owner, caller)
        if earlier:
            return PlannedStage(earlier, spec, written, key, size=None)
        if isinstance(spec, Spec):
            self._submissions.lineage.verify_parent_checkpoint(spec)
        size = self._submissions.size_of(spec, planned)
        return PlannedStage(self._store.runs.new_id(), spec, written, key, size)

    def create(
        self,
        pipeline: PlannedPipeline,
        owner: str,
        caller: Caller,
        origin: Origin,
        after: Sequence[str] = (),
        at: float | None = None,
    ) -> None:
        """Call it in a transaction."""
        for stage in pipeline.stages:
            if stage.size:
                its_origin = replace(origin, stage_key=stage.key)
                self._submissions.create(
                    stage.spec,
                    stage.written,
                    stage.size,
                    owner,
                    caller,
                    None,
                    its_origin,
                    after,
                    stage.run_id,
                )
                self._store.runs.set_start_time([stage.run_id], at)

    def _is_published(self, stage: PlannedStage) -> bool:
        """A reused run may have been asked for the same already."""
        wanted = stage.spec.publish if isinstance(stage.spec, Spec) else None
        asked = self._store.views.get(stage.run_id).hub_request
        if not (wanted and asked):
            return False
        return (asked.repo, asked.private, asked.gguf) == (wanted.repo, wanted.private, wanted.gguf)
