"""A run's provenance: the command, data, code and machines that made it, and whether a rerun matched it."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import PurePosixPath

from raytrain.artifacts.checkpoints import CheckpointFolder, DamagedCheckpoint, manifest_of
from raytrain.control.models.ancestry import lineage_of
from raytrain.control.specs import spec_of
from raytrain.data.cache.entries import CacheEntrySpec
from raytrain.data.loading.plans import DataPlan, PlannedSource
from raytrain.data.sources.recipes import Corpus, digest_of
from raytrain.home import Home
from raytrain.spec import Source
from raytrain.spec.sections.sources import CLEANING_KEYS
from raytrain.store import Store
from raytrain.types.commands import CodeRecord
from raytrain.types.provenance import MAX_LISTED_FILES, Content, Provenance, Reproduction, SourceFile
from raytrain.types.runs import TRAINING


def of(home: Home, store: Store, run_id: str) -> Provenance:
    if store.runs.kind(run_id) != TRAINING:
        code = store.command_records.summary(run_id) or CodeRecord()
        return Provenance(
            commit=code.commit,
            is_dirty=code.is_dirty,
            code=code.script_hash,
            environments=store.attempts.environments(run_id),
            libraries=store.command_records.libraries(run_id),
        )
    provenance = _recorded(store, run_id)
    original = store.runs.origin(run_id).rerun_of
    if not original:
        return provenance
    return replace(provenance, reproduction=_reproduction(home, store, run_id, provenance, original))


def shareable(provenance: Provenance) -> Provenance:
    """Returns it without folders, hosts and the command line, which must not leave the lab."""
    sources = []
    for source in provenance.sources:
        files = [replace(file, path=_without_folder(file.path)) for file in source.files]
        sources.append(replace(source, location=_without_folder(source.location), files=files))
    environments = [replace(environment, host="") for environment in provenance.environments]
    return replace(
        provenance,
        command=[],
        overrides=[],
        sources=sources,
        environments=environments,
        reproduction=None,
        lineage=[replace(each, name=_without_folder(each.name)) for each in provenance.lineage],
    )


def _without_folder(path: str) -> str:
    return PurePosixPath(path).name if path.startswith(("/", "s3://")) else path


def corpora_of(store: Store, run_id: str) -> Iterator[tuple[str, Source, Corpus]]:
    """Yields each source's use (training, validation or test), the source, and its files as pinned."""
    for use, source, _, entry in entries_of(store, run_id):
        yield use, source, entry.corpus


def entries_of(store: Store, run_id: str) -> Iterator[tuple[str, Source, PlannedSource, CacheEntrySpec]]:
    stored_plan = store.runs.data_plan(run_id)
    if not stored_plan:
        return
    plan = DataPlan.from_json(stored_plan)
    sources = chain.from_iterable(spec_of(store, run_id).data.sections.values())
    by_use = {"training": plan.sources, "validation": plan.validation, "test": plan.test}
    planned_sources = [(use, planned) for use, section in by_use.items() for planned in section]
    for (use, planned), source in zip(planned_sources, sources, strict=False):
        recipe = store.tokens.recipe_text(planned.recipe)
        if recipe:
            yield use, source, planned, CacheEntrySpec.from_json(recipe)


def _recorded(store: Store, run_id: str) -> Provenance:
    origin = store.runs.origin(run_id)
    stored_plan = store.runs.data_plan(run_id)
    plan = DataPlan.from_json(stored_plan) if stored_plan else None
    return Provenance(
        command=origin.command,
        overrides=origin.overrides,
        commit=origin.commit,
        is_dirty=origin.is_dirty,
        sources=[_content(store, *each) for each in entries_of(store, run_id)],
        tokenizer=plan.tokenizer if plan else None,
        base_model=plan.base_model if plan else None,
        code=store.runs.spec(run_id).get("code"),
        lineage=lineage_of(store, run_id),
        environments=store.attempts.environments(run_id),
        sizes=store.attempts.sizes(run_id),
    )


def _content(
    store: Store, use: str, source: Source, planned: PlannedSource, entry: CacheEntrySpec
) -> Content:
    corpus = entry.corpus
    counts, is_counted_whole = store.tokens.counts(planned.recipe)
    cleaning = source.model_dump(include=set(CLEANING_KEYS), exclude_none=True)
    if source.decontaminate:  # By their names, since a published provenance must hold no path.
        cleaning["decontaminate"] = [task.name for task in source.decontamination_tasks]
    return Content(
        name=source.name,
        use=use,  # type: ignore[arg-type]
        location=source.location,
        hash=hash_of(corpus),
        file_count=len(corpus.files),
        bytes=None if corpus.hub else sum(file.size for file in corpus.files),
        files=[SourceFile(file.path, file.size, file.digest) for file in corpus.files[:MAX_LISTED_FILES]],
        cleaning=cleaning,
        counts=counts,
        is_counted_whole=is_counted_whole,
    )


def hash_of(corpus: Corpus) -> str:
    if corpus.hub:
        return corpus.hub.revision
    digests = [file.digest for file in corpus.files]
    return digests[0] if len(digests) == 1 else digest_of(digests)


def _reproduction(
    home: Home, store: Store, run_id: str, provenance: Provenance, original: str
) -> Reproduction:
    """Compares a rerun's weights with the original's, at the last step where both have a checkpoint."""
    if not store.runs.exists(original) or store.runs.kind(original) != TRAINING:
        return Reproduction(original, None, f"it is a rerun of {original}, which has been removed")
    folders = [CheckpointFolder(home.checkpoints(each)) for each in (run_id, original)]
    step = max((set(folders[0].steps()) & set(folders[1].steps())) - {0}, default=0)
    checksums = []
    if step:
        with suppress(DamagedCheckpoint):
            checksums = [manifest_of(folder.path(step)).files["model.safetensors"] for folder in folders]

    is_over = store.runs.state(run_id).is_final
    if not checksums or not is_over:
        when = "only at a step of which both have a checkpoint" if is_over else "once it is over"
        return Reproduction(
            original, None, f"it is a rerun of {original}, and can be held against that {when}"
        )
    if checksums[0] == checksums[1]:
        return Reproduction(
            original, True, f"its weights at step {step:,} are those of {original}, bit for bit"
        )
    causes = _differences(store, run_id, provenance, original)
    if causes:
        why = f"They differ in: {', '.join(causes)}"
    else:
        why = "Nothing that is recorded differs; on a GPU that takes train.deterministic"
    return Reproduction(original, False, f"its weights at step {step:,} are not those of {original}. {why}")


def _differences(store: Store, run_id: str, provenance: Provenance, original: str) -> list[str]:
    """Names what a rerun does not have in common with its original."""
    ours = _determinants(store, run_id, provenance)
    theirs = _determinants(store, original, _recorded(store, original))
    causes = [name for name in ours if ours[name] != theirs[name]]
    return ["settings", *causes] if provenance.overrides else causes


def _determinants(store: Store, run_id: str, provenance: Provenance) -> dict[str, object]:
    """Returns what decides a run's weights, other than its settings."""
    demand = store.runs.demand(run_id)
    return {
        "data": [source.hash for source in provenance.sources],
        "the rules that read the data": {corpus.preparation for _, _, corpus in corpora_of(store, run_id)},
        "tokenizer": provenance.tokenizer,
        "base model": provenance.base_model,
        "teacher": DataPlan.from_json(store.runs.data_plan(run_id)).teacher,
        "own code": provenance.code,
        "device": {environment.device for environment in provenance.environments},
        "libraries": {repr(environment.versions) for environment in provenance.environments},
        "workers or cores": (demand.workers, demand.cpus),
        "the steps at which it was resized": provenance.sizes if len(provenance.sizes) > 1 else None,
    }
