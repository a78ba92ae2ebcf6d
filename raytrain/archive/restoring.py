"""Joins a home to an archive, and takes in the history that the home lacks. Weights stay where they are."""

import gzip
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from raytrain.archive.entries import Entry, generations, read_entry, read_marker, write_marker
from raytrain.archive.object_store import ObjectStore, stamp_of
from raytrain.errors import BadInput, Damage, Outage, RaytrainError
from raytrain.home import Home
from raytrain.store import Store
from raytrain.store.archiving import ACCOUNTS
from raytrain.store.runs import preparing_reason
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome
from raytrain.utils.scratch import scratch_folder

THREADS = 16


def connect(home: Home, url: str | None) -> None:
    """While no service runs. None turns the archive off."""
    store = Store(home.store_file)
    state = store.archiving.state()
    if url is None:
        store.archiving.change_state(url=None, trouble=None)
    elif url != state.url:
        _join(home, store, url)
    else:
        with suppress(Outage):  # the home has all that a start needs
            if state.damaged or not read_marker(ObjectStore(url)):
                _join(home, store, url)


def _join(home: Home, store: Store, url: str) -> None:
    if Path(url).is_relative_to(home.root):
        raise BadInput(f"the archive {url} is inside the home, so it would be lost with it")
    objects = ObjectStore(url)
    marker = read_marker(objects)
    if not marker or marker.id != store.archiving.state().id:
        if absent := [path for path in store.archiving.all_paths() if not (home.root / path).exists()]:
            raise Outage(
                f"{url} is not this home's archive, which alone has files such as {absent[0]}. "
                "Copy that archive there first, or use a new home"
            )
        marker = marker or write_marker(objects)
        with store.transaction():
            store.archiving.start_over()
            store.archiving.change_state(url=None, id=marker.id, restored_runs=0)
    damaged = _restore(home, store, objects)
    store.archiving.change_state(url=url, damaged=damaged, trouble=None)


def _restore(home: Home, store: Store, objects: ObjectStore) -> list[str]:
    """Returns what is damaged."""
    sizes = objects.listing(ACCOUNTS) | objects.listing("runs")
    damaged: list[str] = []
    wanted = {
        name: paths
        for name, paths in generations(sizes).items()
        if (name == ACCOUNTS and not store.archiving.state().url)
        or not (name == ACCOUNTS or store.runs.exists(name) or store.archiving.is_pending(name))
    }
    with scratch_folder(home.scratch) as scratch, ThreadPoolExecutor(THREADS) as threads:

        def fetch(name: str) -> Entry | None:
            """The newest that is whole. One that broke off leaves the one before it."""
            for _, path in wanted[name]:
                try:
                    entry = read_entry(objects, path)
                    objects.get(entry.rows, entry.files[entry.rows], Path(scratch, f"{name}.gz"))
                    return entry
                except Damage as damage:
                    cause = damage
            damaged.append(f"{name} was not restored: {cause}")
            return None

        entries = {
            name: entry for name, entry in zip(wanted, threads.map(fetch, wanted), strict=True) if entry
        }
        for name, entry in sorted(entries.items(), key=lambda item: item[1].created_at):
            try:
                _take_in(home, store, name, entry, scratch)
            except RaytrainError as error:
                damaged.append(f"{name} was not restored: {error}")
                continue
            own = ((path, each.size) for path, each in entry.files.items() if path.startswith("runs/"))
            damaged += [f"{path} is missing or cut short" for path, size in own if sizes.get(path) != size]
    return sorted(damaged)


def _take_in(home: Home, store: Store, name: str, entry: Entry, scratch: Path) -> None:
    with gzip.open(scratch / f"{name}.gz") as packed, (rows := scratch / f"{name}.db").open("wb") as plain:
        shutil.copyfileobj(packed, plain)
    files = {path: stored for path, stored in entry.files.items() if path != entry.rows}
    for path, text in entry.manifests.items():
        (home.root / path).parent.mkdir(parents=True, exist_ok=True)
        (home.root / path).write_text(text)
        files[path] = files[path]._replace(stamp=stamp_of(home.root / path))
    with store.transaction():
        store.extracts.take_in(name, rows, f"{Home(Path(entry.home)).bundles}/", f"{home.bundles}/")
        if name != ACCOUNTS:
            store.archiving.add_files(name, files)
            store.archiving.change_state(restored_runs=store.archiving.state().restored_runs + 1)
            carry_on(store, name)
            store.archiving.note_sent(name)
    rows.unlink()


def carry_on(store: Store, run_id: str) -> None:
    for attempt in store.attempts.open(run_id):
        store.attempts.close(attempt.id, Outcome.INTERRUPTED, "the service's disk was lost", attempt.seen_at)
        if attempt.holding and attempt.is_current:  # it may have ended since, and must not run twice
            store.runs.transition(run_id, Trigger.FAIL, "the service's disk was lost while it ran")
    reason = preparing_reason(store.runs.kind(run_id))
    store.runs.transition(run_id, Trigger.RESTORE, reason, "restored from the archive")
