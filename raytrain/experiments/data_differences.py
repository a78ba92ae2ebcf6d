"""Says in words how the data of runs differs. Whether they can be ranked is decided by their keys."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import PurePosixPath

from raytrain.experiments.runs import ComparedRun, HeldOutUse, PinnedData
from raytrain.utils import formatting as fmt

MAX_LISTED = 3

Versions = Sequence[tuple[str, PinnedData]]  # a run's id, with what it read


def data_notes(trials: Sequence[ComparedRun]) -> list[str]:
    """A sentence for each path or task that stood for more than one content."""
    by_name = defaultdict[tuple[str, str], dict[str, tuple[str, PinnedData]]](dict)
    for trial in trials:
        for data in trial.data:
            # A task's hash may be masked for this viewer, and differently for each owner.
            content = data.identity if data.use == "task" else data.hash
            by_name[data.use, data.location].setdefault(content, (trial.id, data))
    clauses = [_changed(list(versions.values())) for versions in by_name.values() if len(versions) > 1]
    notes = [f"{clause[0].upper()}{clause[1:]}." for clause in clauses[:MAX_LISTED]]
    if len(clauses) > MAX_LISTED:
        notes.append(f"{len(clauses) - MAX_LISTED:,} more of their sources and tasks differ too.")
    return notes


def why_tasks_differ(first: ComparedRun, second: ComparedRun, label: str) -> str | None:
    """Returns None if both were scored on the same items."""
    versions = [
        (trial.id, data)
        for trial in (first, second)
        for data in trial.data
        if data.use == "task" and data.location == label
    ]
    return _changed(versions) if len({data.identity for _, data in versions}) > 1 else None


def why_held_out_differs(first: ComparedRun, second: ComparedRun, use: HeldOutUse) -> str:
    """For two runs whose validation, or test, is known to differ."""
    causes = [
        *_source_causes(first, second, use),
        *_setting_causes(first, second, use),
        *_version_causes(first, second, use),
    ]
    if not causes:
        causes = ["their files do not show why, but what is scored also depends on how the data is prepared"]
    return f"{first.id} and {second.id} were scored on different {use} data: {'; '.join(causes)}"


def _scored_sources(trial: ComparedRun, use: HeldOutUse) -> list[PinnedData]:
    """Without sources of its own, a share of the training sources is scored."""
    own = [data for data in trial.data if data.use == use]
    return own or [data for data in trial.data if data.use == "training"]


def _source_causes(first: ComparedRun, second: ComparedRun, use: HeldOutUse) -> Iterator[str]:
    ours = _scored_sources(first, use)
    theirs = _scored_sources(second, use)
    if [(data.use, data.location) for data in ours] != [(data.use, data.location) for data in theirs]:
        if [(data.use, data.identity) for data in ours] != [(data.use, data.identity) for data in theirs]:
            yield f"{_scored_on(first, use)}, and {_scored_on(second, use)}"
        return
    causes = []
    for one, other in zip(ours, theirs, strict=True):
        if one.hash != other.hash:
            causes.append(_changed([(first.id, one), (second.id, other)]))
        elif one.identity != other.identity and one.preparation == other.preparation:
            causes.append(f"{_title(one)} is the same, but they read it with different keys")
    if causes and ours[0].use == "training":
        causes[0] = f"it is a share of the training data, and {causes[0]}"
    yield from causes[:MAX_LISTED]


def _scored_on(trial: ComparedRun, use: HeldOutUse) -> str:
    sources = _scored_sources(trial, use)
    listed = fmt.some_of([f"{data.location} (hash {data.hash})" for data in sources], MAX_LISTED)
    share = trial.scoring.shares.get(use)
    return f"{trial.id} holds out {_percent(share)} of {listed}" if share else f"{trial.id} has {listed}"


def _setting_causes(first: ComparedRun, second: ComparedRun, use: HeldOutUse) -> Iterator[str]:
    def contrast(what: str, one: str, other: str) -> str:
        return f"{what} is {one} in {first.id} and {other} in {second.id}"

    ours = first.scoring
    theirs = second.scoring
    if ours.shares.get(use) and theirs.shares.get(use):
        # The two shares are cut from the text together, so each of them moves the other.
        for name, share in ours.shares.items():
            if share != theirs.shares[name]:
                yield contrast(f"the share data.{name}", _percent(share), _percent(theirs.shares[name]))
    if ours.validation_bytes != theirs.validation_bytes:
        yield contrast("data.validation_bytes", f"{ours.validation_bytes:,}", f"{theirs.validation_bytes:,}")

    tokenizers_differ = first.tokenizer != second.tokenizer
    if ours.token_limit != theirs.token_limit:
        limits = [f"{each.token_limit:,} tokens" if each.token_limit else "unset" for each in (ours, theirs)]
        yield contrast("the limit of train.eval_batches", *limits)
    elif ours.token_limit and tokenizers_differ:
        yield "train.eval_batches counts tokens, and their tokenizers differ"

    if use in ours.packed_length and use in theirs.packed_length:
        lengths = [f"{each.packed_length[use]:,}" for each in (ours, theirs)]
        if lengths[0] != lengths[1]:
            yield contrast("examples are packed to train.seq_len, which", *lengths)
        elif tokenizers_differ:
            yield "examples are packed by their tokens, and their tokenizers differ"


def _version_causes(first: ComparedRun, second: ComparedRun, use: HeldOutUse) -> Iterator[str]:
    ours, theirs = (
        " and ".join(sorted({str(data.preparation) for data in _scored_sources(trial, use)}))
        for trial in (first, second)
    )
    if ours != theirs:
        yield (
            "they were read by different versions of the rules that prepare data, "
            f"{ours} in {first.id} and {theirs} in {second.id}"
        )


def _changed(versions: Versions) -> str:
    hashes = fmt.some_of([f"{data.hash} in {run_id}" for run_id, data in versions], MAX_LISTED + 1)
    first = versions[0][1]
    if first.use != "task":
        return f"{_title(first)} differs{_changed_files(versions)}, with the hash {hashes}"
    paths = sorted({path for _, data in versions for path in data.files})
    origin = f" ({fmt.some_of(paths, MAX_LISTED)})" if paths else ""
    return f"the task {first.location}{origin} differs, and its items have the hash {hashes}"


def _changed_files(versions: Versions) -> str:
    """Of a folder or a glob, names the files that were edited, added or removed."""
    listings = [data.files for _, data in versions]
    paths = sorted({path for files in listings for path in files})
    if len(paths) < 2 or not all(listings):
        return ""
    changed = [path for path in paths if len({files.get(path) for files in listings}) > 1]
    names = [PurePosixPath(path).name for path in changed]
    return f" in {fmt.some_of(names, MAX_LISTED)}" if names else ""


def _title(data: PinnedData) -> str:
    return f"the {data.use} {'file' if data.is_file else 'source'} {data.location}"


def _percent(share: float) -> str:
    return f"{100 * share:.10g}%"
