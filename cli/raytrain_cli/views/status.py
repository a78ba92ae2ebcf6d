"""`status` as text."""

from collections.abc import Sequence

from raytrain.types.lifecycle import State
from raytrain.types.runs import TRAINING, Run
from raytrain.types.status import CacheEntry, Status, Storage, Totals, WorkerStatus
from raytrain.utils import formatting as fmt
from raytrain_cli.output import print_table, say
from raytrain_cli.views.runs import WHO, print_runs, start_of, steps, time_left_of, who, workers_of
from raytrain_cli.views.sweeps import print_sweeps

MAX_WAITING = 20
MAX_ENTRIES = 8


def totals_line(totals: Totals) -> str:
    paused = f", {totals.paused:,} paused" if totals.paused else ""
    return (
        f"{totals.running:,} running, {totals.waiting:,} waiting{paused}, {totals.finished:,} finished; "
        f"{fmt.count(totals.tokens)} tokens trained"
    )


def warnings_of(status: Status) -> list[str]:
    return [*status.warnings, *(f"run {run.id}: {run.warning}" for run in status.running if run.warning)]


def print_status(status: Status) -> None:
    totals = status.totals
    storage = status.storage
    say(totals_line(totals))
    for warning in warnings_of(status):
        say(f"warning: {warning}")
    if status.workers:
        _print_workers(status.workers)
        _print_others(status.workers)
    for coming in status.coming:
        say(f"Coming: {fmt.plural(coming.count, 'node')} of kind {coming.kind}")
    if status.running:
        _print_running(status.running)
    waiting = [*status.queued, *status.paused]
    if waiting:
        rows = [[str(run.place or "-"), *who(run), start_of(run), _why(run)] for run in waiting]
        print_table([">#", *WHO, "starts", "~why"], rows, "Waiting")
        _print_more(totals.waiting + totals.paused - len(waiting), "raytrain ls")
    if status.recent:
        print_runs(status.recent, "Recent")
    if status.sweeps:
        print_sweeps(status.sweeps, "Sweeps")
    if status.cache:
        print_cache(status.cache[:MAX_ENTRIES], "Token cache")
        _print_more(len(status.cache) - MAX_ENTRIES, "raytrain cache ls")
    say(
        f"\nThe cache holds {fmt.size(storage.cache_bytes)} of {fmt.size(storage.cache_budget_bytes)}; "
        f"{fmt.size(storage.free_bytes)} is free in {storage.home or 'its home'}"
    )
    for line in (archive_line(storage), *archive_warnings(storage)):
        say(line)


def _print_running(runs: Sequence[Run]) -> None:
    rows = [[*who(run), steps(run), fmt.loss(run.loss), pace_of(run)] for run in runs]
    print_table([*WHO, ">step", ">loss", "~pace"], rows, "Running")
    for run in runs:
        may_be_resized = run.workers_reason and any(worker.device != "cpu" for worker in run.workers)
        if may_be_resized or (run.kind == TRAINING and len(run.workers) > 1):
            say(f"{run.id} has {workers_of(run)}")


def archive_line(storage: Storage) -> str:
    if not storage.archive:
        return "The archive is off; `raytrain up --archive URL` turns it on"
    restored = fmt.plural(storage.restored_runs, "run")
    return f"The archive is on, at {storage.archive}: {restored} restored, {storage.pending_runs:,} pending"


def archive_warnings(storage: Storage) -> list[str]:
    damaged = [f"damaged in the archive: {each}" for each in storage.damaged[:MAX_ENTRIES]]
    more = len(storage.damaged) - MAX_ENTRIES
    lines = [storage.warning, *damaged, f"and {more:,} more, which --json lists" if more > 0 else None]
    return [f"warning: {line}" for line in lines if line]


def _print_more(hidden: int, command: str) -> None:
    if hidden > 0:
        say(f"and {hidden:,} more: `{command}` lists them")


def _print_others(workers: Sequence[WorkerStatus]) -> None:
    rows = [
        [
            fmt.shortened(worker.host, 20),
            worker.device,
            each.user,
            str(each.pid),
            each.name,
            fmt.size(each.bytes),
        ]
        for worker in workers
        for each in worker.others
    ]
    if rows:
        print_table(
            ["host", "device", "user", ">pid", "~program", ">holds"], rows, "On GPUs, through no queue"
        )


def pace_of(run: Run) -> str:
    if run.until and not run.reason:
        devices = ", ".join(worker.device for worker in run.workers)
        left = f", {time_left_of(run)} left" if run.last_step else ""
        return f"{run.kind} on {devices} until {fmt.moment(run.until)[5:16]}{left}"
    if run.reason or not run.tokens_per_second:
        return run.reason or ""
    return f"{fmt.count(run.tokens_per_second)} tokens/s, {fmt.duration(run.seconds_left)} left"


def _why(run: Run) -> str:
    return run.reason or run.state if run.state is not State.PREPARING else f"preparing: {run.reason}"


def _print_workers(workers: Sequence[WorkerStatus]) -> None:
    rows = [
        [
            each.node[:8],
            fmt.shortened(each.host, 20),
            each.device,
            each.state,
            use_of(each),
            " ".join(each.runs),
        ]
        for each in workers
    ]
    print_table(["node", "host", "device", "state", "~in use", "~runs"], rows, "Workers")


def use_of(worker: WorkerStatus) -> str:
    if worker.device == "cpu":
        memory = (
            worker.memory_bytes
            and f", {worker.allocated_bytes / 2**30:,.1f} of {fmt.gibibytes(worker.memory_bytes)}"
        )
        return f"{worker.allocated:g} of {fmt.plural(worker.capacity, 'core')}{memory or ''}"
    is_shared = (worker.foreign_bytes or 0) > 10**8
    return (
        f"{worker.allocated:.0%} of {worker.kind}"
        + is_shared * f"; others hold {fmt.size(worker.foreign_bytes)}"
    )


def print_cache(entries: Sequence[CacheEntry], title: str | None = None) -> None:
    rows = [
        [
            entry.key[:8],
            _last_part(entry.source, 24),
            _last_part(entry.tokenizer or "-", 16),
            fmt.count(entry.tokens),
            fmt.count(entry.target),
            "-" if entry.percent is None else f"{int(entry.percent)}%",
            entry.state,
            fmt.size(entry.bytes),
        ]
        for entry in entries
    ]
    print_table(["key", "~source", "tokenizer", ">tokens", ">target", ">done", "state", ">size"], rows, title)
    for entry in entries:
        if entry.reason:
            say(f"{entry.key[:8]}: {entry.reason}")


def _last_part(path: str, width: int) -> str:
    """With the folder too, where the last part is a pattern or a name that many files have."""
    parts = path.rstrip("/").split("/")
    return fmt.shortened(
        "/".join(parts[-2:] if "*" in parts[-1] or parts[-1] == "tokenizer.json" else parts[-1:]), width
    )
