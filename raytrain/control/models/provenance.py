"""What made a run, from what the store has of it."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain
from pathlib import PurePosixPath

from raytrain.artifacts.checkpoints import CheckpointFolder, DamagedCheckpoint, manifest_of
from raytrain.control.specs import spec_of
from raytrain.data.loading.plans import DataPlan
from raytrain.data.sources.recipes import CacheEntrySpec, Corpus, digest_of
from raytrain.home import Home
from raytrain.spec import Source
from raytrain.store import Store
from raytrain.types.provenance import MAX_LISTED_FILES, Content, Provenance, Reproduction, SourceFile
from raytrain.types.runs import TRAINING


def of(home: Home, store: Store, run_id: str) -> Provenance:
    if store.runs.kind(run_id) != TRAINING:
        return Provenance(environments=store.attempts.environments(run_id))
    own, earlier = _recorded(store, run_id), store.runs.origin(run_id).rerun_of
    return replace(own, reproduction=_reproduction(home, store, run_id, own, earlier) if earlier else None)


def shareable(provenance: Provenance) -> Provenance:
    """Without the folders, the hosts and the command, which are the lab's own."""

    def bare(path: str) -> str:
        return PurePosixPath(path).name if path.startswith(("/", "s3://")) else path

    sources = [
        replace(each, location=bare(each.location), files=[replace(f, path=bare(f.path)) for f in each.files])
        for each in provenance.sources
    ]
    machines = [replace(each, host="") for each in provenance.environments]
    return replace(
        provenance, command=[], overrides=[], sources=sources, environments=machines, reproduction=None
    )


def corpora_of(store: Store, run_id: str) -> Iterator[tuple[str, Source, Corpus]]:
    """Each source with its use, as it was pinned."""
    if not (text := store.runs.data_plan(run_id)):
        return
    plan, sources = (
        DataPlan.from_json(text),
        chain.from_iterable(spec_of(store, run_id).data.sections.values()),
    )
    uses = {"training": plan.sources, "validation": plan.validation, "test": plan.test}
    for (use, planned), source in zip(((u, e) for u in uses for e in uses[u]), sources, strict=False):
        if recipe := store.tokens.recipe_text(planned.recipe):
            yield use, source, CacheEntrySpec.from_json(recipe).corpus


def _recorded(store: Store, run_id: str) -> Provenance:
    origin, text = store.runs.origin(run_id), store.runs.data_plan(run_id)
    plan = DataPlan.from_json(text) if text else None
    return Provenance(
        command=origin.command,
        overrides=origin.overrides,
        commit=origin.commit,
        is_dirty=origin.is_dirty,
        sources=[_content(*each) for each in corpora_of(store, run_id)],
        tokenizer=plan.tokenizer if plan else None,
        base_model=plan.base_model if plan else None,
        code=store.runs.spec(run_id).get("code"),
        environments=store.attempts.environments(run_id),
    )


def _content(use: str, source: Source, corpus: Corpus) -> Content:
    digests = [file.digest for file in corpus.files]
    return Content(
        name=source.name,
        use=use,  # type: ignore[arg-type]
        location=source.location,
        hash=corpus.hub.revision if corpus.hub else digests[0] if len(digests) == 1 else digest_of(digests),
        file_count=len(digests),
        bytes=None if corpus.hub else sum(file.size for file in corpus.files),
        files=[SourceFile(file.path, file.size, file.digest) for file in corpus.files[:MAX_LISTED_FILES]],
    )


def _reproduction(home: Home, store: Store, run_id: str, own: Provenance, earlier: str) -> Reproduction:
    if not store.runs.exists(earlier) or store.runs.kind(earlier) != TRAINING:
        return Reproduction(earlier, None, f"it is a rerun of {earlier}, which has been removed")
    ours, theirs = (CheckpointFolder(home.checkpoints(each)) for each in (run_id, earlier))
    sums, step = [], max({*ours.steps()} & {*theirs.steps()} - {0}, default=0)
    with suppress(DamagedCheckpoint):
        sums = [manifest_of(each.path(step)).files["model.safetensors"] for each in (ours, theirs) if step]
    if not sums or not store.runs.state(run_id).is_final:
        why = (
            "once it is over"
            if not store.runs.state(run_id).is_final
            else "only at a step of which both have a checkpoint"
        )
        return Reproduction(earlier, None, f"it is a rerun of {earlier}, and can be held against that {why}")
    if sums[0] == sums[1]:
        return Reproduction(
            earlier, True, f"its weights at step {step:,} are those of {earlier}, bit for bit"
        )
    both = own, _recorded(store, earlier)
    sides: dict[str, Sequence[object]] = {
        "settings": [own.overrides, []],
        "data": [[each.hash for each in side.sources] for side in both],
        "tokenizer": [side.tokenizer for side in both],
        "base model": [side.base_model for side in both],
        "own code": [side.code for side in both],
        "device": [{each.device for each in side.environments} for side in both],
        "libraries": [{repr(each.versions) for each in side.environments} for side in both],
        "workers or cores": [(d.workers, d.cpus) for d in map(store.runs.demand, (run_id, earlier))],
    }
    causes = ", ".join(name for name, (first, second) in sides.items() if first != second)
    why = (
        f"They differ in: {causes}"
        if causes
        else "Nothing that is recorded differs; on a GPU that takes train.deterministic"
    )
    return Reproduction(earlier, False, f"its weights at step {step:,} are not those of {earlier}. {why}")
