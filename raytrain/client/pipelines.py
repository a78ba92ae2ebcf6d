"""Submitting several specs that name each other."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.client.base import Base
from raytrain.client.origins import origin_here
from raytrain.types.sweeps import StageRun
from raytrain.utils import hub
from raytrain.utils.start_times import StartTime, start_time

if TYPE_CHECKING:
    from raytrain.client.uploads import Progress
    from raytrain.experiments.pipelines import LoadedStage, PipelineSource

log = logging.getLogger(__name__)


class PipelineMethods(Base):
    def submit_stages(
        self,
        stages: "PipelineSource",
        overrides: Sequence[str] = (),
        *,
        owner: str | None = None,
        progress: "Progress" = lambda *_: None,
        after: Sequence[str] = (),
        at: StartTime | None = None,
    ) -> list[StageRun]:
        """Queues a file with several specs, or a list of them. An override is as in "chat:train.steps=50".

        Each comes after those that it names. A stage whose inputs have not changed is reused.
        """
        from raytrain.experiments.pipelines import load_stages, tracing

        start_at = start_time(at)
        loaded = load_stages(self._stages_with_tables(stages), overrides)
        publishes = any(getattr(stage.spec, "publish", None) for stage in loaded)
        with tracing(loaded):
            body = {
                "stages": self._reachable_stages(loaded, progress, {}),
                "owner": owner or self.own_name(),
                "hub_token": hub.own_token() if publishes else None,
                "after": after,
                "at": start_at,
                "origin": origin_here(Path(loaded[0].origins.file), list(overrides)),
            }
            return self._call(list[StageRun], "POST", "/pipelines", body)

    def _stages_with_tables(self, stages: "PipelineSource") -> "PipelineSource":
        if isinstance(stages, str) or not isinstance(stages, Sequence):
            return stages
        from raytrain.client.tables import with_tables_uploaded

        return [with_tables_uploaded(self._connection, stage) for stage in stages]

    def _reachable_stages(
        self, stages: Sequence["LoadedStage"], progress: "Progress", sent: dict[Any, str]
    ) -> list[dict[str, Any]]:
        from raytrain.spec import Spec
        from raytrain.spec.own_code import what_cannot_apply

        for spec in (stage.spec for stage in stages if isinstance(stage.spec, Spec)):
            for note in what_cannot_apply(spec):
                log.warning("note: stage %s: %s", spec.name, note)
        return [{"spec": self._reachable(each, progress, sent), "written": each.written} for each in stages]
