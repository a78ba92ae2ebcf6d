"""Joins a home to an archive, and takes in the history that the home lacks. Weights stay where they are."""

import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path

from raytrain.archive import contents
from raytrain.archive.entries import ARCHIVE_VERSION, Marker, read_marker, write_marker
from raytrain.archive.lease import ArchiveInUse, ArchiveLease
from raytrain.archive.object_store import ObjectStore, stamp_of
from raytrain.archive.surveying import (
    EntryFinding,
    Standing,
    listed,
    resend_what_is_missing,
    survey,
    unpacked,
)
from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.errors import BadInput, Outage, RaytrainError
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.archiving import ACCOUNTS
from raytrain.store.runs import preparing_reason
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome
from raytrain.utils.checksums import sha256_of
from raytrain.utils.scratch import scratch_folder


def connect(home: Home, url: str | None, tell: Callable[[str], None] = lambda _: None) -> None:
    """While no service runs. None turns the archive off."""
    store = Store(home.store_file)
    if url is None:
        store.archiving.change_state(url=None, trouble=None)
        return
    is_its_archive = url == store.archiving.state().url
    try:
        _join(home, store, url, tell)
    except Outage as outage:
        # The home has all that a start needs, and its uploader takes the lease once the archive is back.
        if isinstance(outage, ArchiveInUse) or not is_its_archive:
            raise


def _join(home: Home, store: Store, url: str, tell: Callable[[str], None]) -> None:
    if Path(url).is_relative_to(home.root):
        raise BadInput(f"the archive {url} is inside the home, so it would be lost with it")
    objects = ObjectStore(url)
    marker = read_marker(objects)
    lease = ArchiveLease(home, store, objects)
    lease.wait_until_free(tell)
    if not marker or marker.id != store.archiving.state().id:
        marker = _adopt_archive(home, store, objects, marker)
    if marker.version < ARCHIVE_VERSION:  # An older raytrain knows no lease, and now refuses the archive.
        write_marker(objects, marker.id)
    lease.take()
    try:
        _catch_up(home, store, objects, tell)
    except ArchiveInUse:
        lease.release()
        raise
    store.archiving.change_state(url=url, trouble=None)


def _adopt_archive(home: Home, store: Store, objects: ObjectStore, marker: Marker | None) -> Marker:
    """For an archive whose marker is another's, missing or damaged. It must have all that the home lacks."""
    absent = {path: size for path, size in store.archiving.sizes().items() if not (home.root / path).exists()}
    sizes = objects.listing("")
    for path, size in absent.items():
        if sizes.get(path) != size:
            raise Outage(
                f"{objects.url} is not this home's archive, which alone has files such as {path}. "
                "Copy that archive there first, or use a new home"
            )
    marker = marker or write_marker(objects)
    with store.transaction():
        if not absent:
            store.archiving.start_over()
            store.archiving.change_state(url=None, restored_runs=0)
        store.archiving.change_state(id=marker.id)
    return marker


def _catch_up(home: Home, store: Store, objects: ObjectStore, tell: Callable[[str], None]) -> None:
    sizes = objects.listing("")
    unread: dict[str, str] = {}
    with scratch_folder(home.scratch) as scratch:
        findings = survey(store, objects, sizes, scratch)
        _refuse_diverged(store, objects.url, findings)
        newer = [name for name, finding in findings.items() if finding.standing is Standing.NEWER]
        was_used = bool(store.archiving.known_entries() or store.archiving.sizes())
        accounts = findings.get(ACCOUNTS)
        if newer and accounts and accounts.standing is Standing.OURS and accounts.entry:
            # They have no history to go by, but whoever wrote the newer runs wrote them too.
            findings[ACCOUNTS] = replace(accounts, standing=Standing.NEWER)
            newer.append(ACCOUNTS)
        for name in sorted(newer, key=lambda name: _created_at(findings[name])):
            try:
                _take_in(home, store, name, findings[name])
            except RaytrainError as error:
                unread[name] = str(error)
    if newer and was_used:
        tell(f"Another home has used the archive since this one. Taken in from it: {listed(newer)}.")
    with store.transaction():
        for name, finding in findings.items():
            if finding.standing is Standing.DAMAGED:
                unread[name] = finding.cause
            elif finding.standing is Standing.OURS:
                _note_as_ours(store, name, finding)
        gone = [name for name in store.archiving.known_entries() if name not in findings]
        for name in gone:
            store.archiving.note_change(name)
        resend_what_is_missing(store, home.root, sizes)
    gone = [name for name in gone if store.runs.exists(name)]
    if gone:
        tell(f"The archive no longer has these runs of this home, so they are sent again: {listed(gone)}.")
    damaged = [f"{name} was not restored: {cause}" for name, cause in unread.items()]
    for path, size in store.archiving.sizes().items():
        if sizes.get(path) != size:
            damaged.append(f"{path} is missing or cut short")
    store.archiving.change_state(damaged=sorted(damaged), unread=sorted(unread))


def _created_at(finding: EntryFinding) -> float:
    assert finding.entry
    return finding.entry.created_at


def _refuse_diverged(store: Store, url: str, findings: Mapping[str, EntryFinding]) -> None:
    diverged = [name for name, finding in findings.items() if finding.standing is Standing.DIVERGED]
    for name in diverged:
        if not store.archiving.known_entry(name):  # So that removing it here cannot reach that entry.
            store.archiving.note_entry(name, 0, 0.0)
    if diverged:
        raise ArchiveInUse(
            f"another home has changed these runs in the archive {url}, and so has this one: "
            f"{listed(diverged)}. Nothing was changed. To take the archive's, export what you need of this "
            "home's, remove them with `raytrain rm`, which leaves the archive's newer ones, and run `up` "
            "again. `raytrain up --archive none` serves this home by itself"
        )


def _note_as_ours(store: Store, name: str, finding: EntryFinding) -> None:
    known = store.archiving.known_entry(name)
    if known is None or known.generation < finding.generation:
        store.archiving.note_entry(name, finding.generation, known.at if known else time.time())
    elif finding.generation < known.generation:  # The archive has been put back to an earlier state.
        store.archiving.note_change(name)


def _take_in(home: Home, store: Store, name: str, finding: EntryFinding) -> None:
    entry = finding.entry
    assert entry and finding.rows
    rows = unpacked(finding.rows)
    files = {path: stored for path, stored in entry.files.items() if path != entry.rows}
    for path, stored in files.items():
        local = home.root / path
        if path.startswith("runs/") and local.exists() and sha256_of(local) != stored.sha256:
            home.set_aside(local)
    for path, text in entry.manifests.items():
        (home.root / path).parent.mkdir(parents=True, exist_ok=True)
        (home.root / path).write_text(text)
    for path, stored in files.items():
        if (home.root / path).exists():
            files[path] = stored._replace(stamp=stamp_of(home.root / path))
    archiving = store.archiving
    with store.transaction():
        known = archiving.known_entry(name)
        store.extracts.take_in(
            name,
            rows,
            old_folder=f"{Home(Path(entry.home)).bundles}/",
            new_folder=f"{home.bundles}/",
            changed_since=known.at if known and archiving.is_pending(name) else None,
            replaces=bool(known or archiving.state().url or store.runs.exists(name)),
        )
        archiving.forget_entry(name)
        archiving.add_files(name, files)
        archiving.note_entry(name, finding.generation, time.time())
        if name != ACCOUNTS:
            archiving.change_state(restored_runs=archiving.state().restored_runs + 1)
            _end_at_its_archived_checkpoint(home, store, name)
            carry_on(store, name)
            archiving.note_sent(name)
    rows.unlink()


def _end_at_its_archived_checkpoint(home: Home, store: Store, run_id: str) -> None:
    """The curve that was taken in does not lead to a later checkpoint of this home's."""
    newest = max(contents.archived_steps(home, store, run_id), default=None)
    folder = CheckpointFolder(home.checkpoints(run_id))
    for step in folder.steps():
        if newest is None or step > newest:
            home.set_aside(folder.path(step))
    # An entry is made while the run goes on, so its rows may tell of a checkpoint that came just after it.
    if not store.runs.state(run_id).is_final:
        store.runs.set_saved_step(run_id, newest)


def carry_on(store: Store, run_id: str) -> None:
    for attempt in store.attempts.open(run_id):
        store.attempts.close(attempt.id, Outcome.INTERRUPTED, "the service's disk was lost", attempt.seen_at)
        if attempt.holding and attempt.is_current:  # it may have ended since, and must not run twice
            store.runs.transition(run_id, Trigger.FAIL, "the service's disk was lost while it ran")
    reason = preparing_reason(store.runs.kind(run_id))
    store.runs.transition(run_id, Trigger.RESTORE, reason, "restored from the archive")
