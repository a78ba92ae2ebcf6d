"""Reads which files and tasks a run had, so that a comparison can name those that differ."""

from collections.abc import Sequence
from dataclasses import replace

from raytrain.control.models.provenance import hash_of
from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.loading.plans import DataPlan, PlannedSource
from raytrain.experiments.runs import DataUse, PinnedData, ScoringSettings
from raytrain.spec import Spec
from raytrain.store import Store
from raytrain.store.results.scores import StoredScore

HASH_LENGTH = 24  # as `raytrain show` prints a provenance's
_USES: dict[str, DataUse] = {"sources": "training", "validation": "validation", "test": "test"}


class PinnedDataReader:
    """It reads each source once, since a sweep's members share theirs and one may list many files."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._sources: dict[tuple[str, PlannedSource], PinnedData] = {}

    def sources(self, plan: DataPlan) -> list[PinnedData]:
        found = []
        for section, use in _USES.items():
            for index, source in enumerate(getattr(plan, section)):
                key = f"data.{section}.{index}"
                if (key, source) not in self._sources:
                    self._sources[key, source] = self._source(key, use, source)
                found.append(self._sources[key, source])
        return found

    def tasks(self, run_id: str, spec: Spec, scores: Sequence[StoredScore]) -> list[PinnedData]:
        """A task's file is known only if the run's own spec names it."""
        paths = {task.name: task.path for task in spec.eval.tasks} if spec.eval else {}
        scoring = self._store.scores.scoring_of(run_id)
        own = {task.digest: paths.get(task.name) for task in scoring.tasks} if scoring else {}
        digests = {stored.score.label: stored.task for stored in scores}
        return [_task(label, digest, own.get(digest)) for label, digest in digests.items()]

    def _source(self, key: str, use: DataUse, source: PlannedSource) -> PinnedData:
        data = PinnedData(
            key=key,
            use=use,
            location=source.name,
            hash="unknown",
            identity=source.corpus or source.key,
            preparation=source.preparation,
        )
        recipe = self._store.tokens.recipe_text(source.recipe)
        if not recipe:
            return data
        corpus = CacheEntrySpec.from_json(recipe).corpus
        return replace(
            data,
            location=corpus.location,
            hash=hash_of(corpus)[:HASH_LENGTH],
            files={file.path: file.digest for file in corpus.files},
            is_file=[file.path for file in corpus.files] == [corpus.location],
        )


def _task(label: str, digest: str, path: str | None) -> PinnedData:
    return PinnedData(
        key=f"eval.tasks.{label}",
        use="task",
        location=label,
        hash=digest[:HASH_LENGTH],
        identity=digest,
        files={path: digest} if path else {},
    )


def scoring_settings(spec: Spec, plan: DataPlan) -> ScoringSettings:
    data = spec.data
    batches = spec.train.eval_batches
    scored = {"validation": plan.validation or plan.sources, "test": plan.test or plan.sources}
    packed = [use for use, sources in scored.items() if any(source.examples for source in sources)]
    return ScoringSettings(
        shares={"validation": data.validation_share, "test": data.test_share},
        validation_bytes=data.validation_bytes,
        token_limit=batches * spec.tokens_per_step if batches else None,
        packed_length=dict.fromkeys(packed, spec.train.seq_len),
    )
