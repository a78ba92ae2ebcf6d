"""The code that a run had: a spec's own, or what was recorded of a command's. It is for the run's owner."""

import io
import tarfile

from raytrain.archive.fetching import Fetcher
from raytrain.artifacts.code import CODE_FILE, unzipped
from raytrain.errors import Damage, NotFound
from raytrain.home import Home
from raytrain.store import Store
from raytrain.types.commands import CodeFiles
from raytrain.types.provenance import Code
from raytrain.types.runs import COMMAND, TRAINING


def files_of(home: Home, store: Store, run_id: str) -> CodeFiles:
    """Raises `NotFound`, with the reason, for a run that has no code."""
    run = store.views.get(run_id)
    if run.kind == COMMAND:
        if store.command_records.summary(run_id):
            return store.command_records.files(run_id)
        if run.attempts and run.state.is_final:
            raise NotFound(f"no code was recorded for run {run_id}")
        raise NotFound(f"run {run_id} has no code yet: a command's is recorded as it starts")
    digest = store.runs.spec(run_id).get("code") if run.kind == TRAINING else None
    if not digest:
        raise NotFound(f"run {run_id} has no code of its own")
    path = home.code / digest / CODE_FILE
    Fetcher(home, store).files([path])
    if not path.exists():
        raise Damage(f"the code of run {run_id} is neither at {path} nor in the archive")
    return CodeFiles(unzipped(path), {})


def code_of(home: Home, store: Store, run_id: str) -> Code:
    found = files_of(home, store, run_id)
    record = store.command_records.summary(run_id)
    return Code(
        files=sorted(found.files),
        commit=record.commit if record else store.runs.origin(run_id).commit,
        diff=b"".join(found.diffs.values()).decode(errors="replace"),
        notes=record.notes if record else [],
    )


def as_tar(files: dict[str, bytes]) -> bytes:
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            entry.mode = 0o755 if content.startswith(b"#!") else 0o644
            archive.addfile(entry, io.BytesIO(content))
    return buffer.getvalue()
