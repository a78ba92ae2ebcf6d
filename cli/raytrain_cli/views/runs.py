"""Runs as text."""

import csv
import shlex
import sys
from collections.abc import Sequence
from itertools import starmap

from raytrain.types.lifecycle import FINISHED_WELL, State
from raytrain.types.runs import EVALUATION, KEPT, LEASE, TRAINING, Checkpoints, HubRepo, Run, RunDetail
from raytrain.types.searches import FoundRun
from raytrain.types.timings import Throughput, TimeSpent
from raytrain.utils import formatting as fmt
from raytrain_cli.output import one_line, print_fields, print_table, spreadsheet_text

NAME_WIDTH = 24
OWNER_WIDTH = 12
WHO = ["id", "~name", "user"]
LISTED = ("id", "name", "owner", "user", "state", "step", "loss", "val_loss", "created_at")
CSV_COLUMNS = (
    "id",
    "name",
    "owner",
    "state",
    "reason",
    "parameters",
    "step",
    "total_steps",
    "tokens",
    "loss",
    "val_loss",
    "tokens_per_second",
    "created_at",
    "finished_at",
)


def who(run: Run) -> list[str]:
    return [run.id, fmt.shortened(run.name, NAME_WIDTH), fmt.shortened(run.owner, OWNER_WIDTH)]


def start_of(run: Run) -> str:
    return fmt.from_now(run.expected_start, is_limit=run.expected_start_is_limit)


def time_left_of(run: Run) -> str:
    left = fmt.duration(run.seconds_left)
    return f"at most {left}" if run.seconds_left_is_limit else left


def workers_of(run: Run) -> str:
    """How many workers a running run has, and why no more."""
    size = fmt.plural(len(run.workers), "worker") if run.workers else "starting"
    if run.borrowed_gpus:
        size += f", with {fmt.plural(run.borrowed_gpus, 'GPU')} borrowed"
    return f"{size}: {run.workers_reason}" if run.workers_reason else size


def steps(run: Run) -> str:
    if run.kind in KEPT and not run.last_step:
        return f"{run.step:,}" if run.step else "-"
    return f"{run.step:,}/{run.last_step:,}" if run.last_step else f"{run.step:,}/∞"


def grant_of(run: RunDetail) -> str:
    """What a command or a lease asks for."""
    spec = run.spec
    gpus = run.spec["gpus"]
    parts = [
        f"{gpus:.0%} of a GPU" if 0 < gpus < 1 else fmt.plural(gpus, "GPU") if gpus else "no GPU",
        spec["cpus"] and fmt.plural(spec["cpus"], "core"),
        spec["memory"] and fmt.size(spec["memory"]),
    ]
    return f"{', '.join(filter(None, parts))} and at most {fmt.duration(spec['time'])}"


def outcome(run: Run) -> str:
    held_up = run.holds_up if isinstance(run, RunDetail) else []
    return _outcome(run) + (f"\nIt holds up {fmt.some_of(held_up)}." if held_up else "")


def _outcome(run: Run) -> str:
    title = f"{'Lease' if run.kind == LEASE else 'Run'} {run.id} ({one_line(run.name)})"
    if run.kind in KEPT and run.state is State.SUCCEEDED:
        took = fmt.duration(run.seconds)
        return f"{title} ended after {took}, with exit code 0."
    if run.kind == EVALUATION and run.state is State.SUCCEEDED:
        took = fmt.duration((run.finished_at or 0) - run.created_at)
        return f"{title} has {fmt.plural(run.step, 'score')}, after {took}."
    if run.kind not in KEPT and run.state in FINISHED_WELL:
        took = fmt.duration(run.seconds)
        validation = "" if run.val_loss is None else f", validation loss {fmt.loss(run.val_loss)}"
        ending = (
            f"stopped at step {run.step:,}, because {run.reason}" if run.reason else f"succeeded in {took}"
        )
        return f"{title} {ending}: loss {fmt.loss(run.loss)}{validation}."
    return f"{title} was cancelled." if run.state is State.CANCELLED else f"{title} {run.state}: {run.reason}"


_HEADERS = [*WHO, "state", ">step", ">loss", ">val loss", ">submitted"]


def _cells(run: Run) -> list[str]:
    return [
        *who(run),
        run.state,
        steps(run),
        fmt.loss(run.loss),
        fmt.loss(run.val_loss),
        fmt.ago(run.created_at),
    ]


def print_runs(runs: Sequence[Run], title: str | None = None) -> None:
    print_table(_HEADERS, map(_cells, runs), title)


def labels_of(run: Run) -> list[tuple[str, str | None]]:
    return [("project", run.project), ("tags", ", ".join(run.tags)), ("note", run.note)]


def print_found(runs: Sequence[FoundRun], *, only_values: bool) -> None:
    """A project and tags have a column once some run has them."""
    used = (
        [] if only_values else [key for key in ("project", "tags") if any(getattr(run, key) for run in runs)]
    )
    values = [{key: getattr(run, key) for key in used} | run.values for run in runs]
    usual = 1 + ("name" not in values[0]) if only_values else len(_HEADERS)
    print_table(
        [*_HEADERS[:usual], *(f"~{one_line(key)}" for key in values[0])],
        ([*_cells(run)[:usual], *starmap(_cell, own.items())] for run, own in zip(runs, values, strict=True)),
    )


def _cell(key: str, value: object) -> str:
    if isinstance(value, float) and key.endswith("_at"):
        return fmt.moment(value)
    if key == "tags" and isinstance(value, list):
        return ", ".join(value)
    return fmt.setting(value)


def print_runs_as_csv(runs: Sequence[FoundRun], *, only_values: bool) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    usual = ("id", "name") if only_values else CSV_COLUMNS
    rows = [{name: getattr(run, name) for name in usual} | run.values for run in runs]
    writer.writerow(map(spreadsheet_text, rows[0] if rows else usual))
    for row in rows:
        writer.writerow(
            value if value is None or isinstance(value, int | float) else spreadsheet_text(_cell(key, value))
            for key, value in row.items()
        )


def hub_line(repo: HubRepo, run: Run) -> str:
    facts = [repo.visibility]
    if not repo.is_confirmed:
        facts.append("files were sent, and the Hub has not confirmed them")
    elif repo.step not in (None, run.step):
        facts.append(f"has step {repo.step:,}")
    return f"{repo.url} ({'; '.join(facts)})"


def _listed(checkpoints: Checkpoints) -> str:
    steps = [f"{step} (best)" if step == checkpoints.best else str(step) for step in checkpoints.steps]
    return ", ".join(steps if len(steps) <= 20 else [*steps[:10], "…", *steps[-9:]])


def _training_fields(run: RunDetail) -> list[tuple[str, str | None]]:
    return [
        ("model", f"{fmt.count(run.parameters)} parameters"),
        ("step", f"{steps(run)} ({fmt.count(run.tokens)} of {fmt.count(run.planned_tokens)} tokens)"),
    ]


def _command_fields(run: RunDetail) -> list[tuple[str, str | None]]:
    spec = run.spec
    folder = f"{spec['folder']} on {spec['host']}" if spec["host"] else f"a copy of {spec['folder']}"
    return [
        (run.kind, "(private)" if run.is_redacted else shlex.join(spec["command"])),
        ("folder", None if run.is_redacted else folder),
        ("asks for", grant_of(run) + "; it may be preempted" * spec["preemptible"]),
        ("until", fmt.moment(run.until) if run.until else None),
        ("exit code", None if run.exit_code is None else str(run.exit_code)),
        ("step", steps(run) if run.step else None),
    ]


def _evaluation_fields(run: RunDetail) -> list[tuple[str, str | None]]:
    return [
        ("models", ", ".join(each["name"].removeprefix("run:") for each in run.spec["models"])),
        ("tasks", ", ".join(each["name"] for each in run.spec["tasks"])),
        ("scores", steps(run)),
    ]


_FIELDS = {TRAINING: _training_fields, EVALUATION: _evaluation_fields, **dict.fromkeys(KEPT, _command_fields)}


def _speed_fields(run: RunDetail) -> list[tuple[str, str | None]]:
    latest = f"{run.tokens_per_second:,.0f} tokens/s" if run.tokens_per_second else None
    if not (run.time and run.time.in_steps and run.time.whole_run):
        return [("speed", latest)]
    return [
        ("speed now", latest if run.state is State.RUNNING else None),
        ("speed", f"{_throughput(run.time.in_steps)} in its steps"),
        ("", f"{_throughput(run.time.whole_run)} over all its time on workers"),
    ]


def _throughput(throughput: Throughput) -> str:
    speed = f"{throughput.tokens_per_second:,.0f} tokens/s"
    return speed if throughput.mfu is None else f"{speed} ({throughput.mfu:.1%} MFU)"


def _print_time(spent: TimeSpent) -> None:
    rows = [
        [part, fmt.precise_duration(seconds), f"{seconds / spent.total_seconds:.1%}"]
        for part, seconds in spent.seconds.items()
    ]
    total = ["in all", fmt.precise_duration(spent.total_seconds), ""]
    print_table(["part", ">time", ">share"], [*rows, total], "Time")


def print_run(run: RunDetail, checkpoints: Checkpoints) -> None:
    workers = "; ".join(f"{worker.device} on {worker.host}, pid {worker.pid}" for worker in run.workers)
    print_fields(
        [
            ("run", f"{run.id}  {run.name}"),
            ("state", f"{run.state}: {run.reason}" if run.reason else run.state),
            ("next", run.what_next if run.request and run.what_next != run.reason else None),
            ("place", f"{run.place:,} in the queue" if run.place else None),
            ("expected start", start_of(run) if run.expected_start else None),
            ("user", f"{run.owner}, at {run.priority} priority"),
            *labels_of(run),
            ("sweep", run.sweep),
            ("parent", run.parent and f"{run.parent}, at step {run.parent_step:,}"),
            ("after", ", ".join(run.after)),
            ("holds up", fmt.some_of(run.holds_up)),
            ("start time", fmt.moment(run.start_at) if run.start_at else None),
            *_FIELDS.get(run.kind, _training_fields)(run),
            ("loss", None if run.loss is None else fmt.loss(run.loss)),
            ("val loss", None if run.val_loss is None else fmt.loss(run.val_loss)),
            ("test loss", None if run.test_loss is None else fmt.loss(run.test_loss)),
            ("checkpoints", _listed(checkpoints)),
            *_speed_fields(run),
            ("time left", None if run.seconds_left is None else time_left_of(run)),
            ("peak memory", fmt.size(run.peak_bytes) if run.peak_bytes else None),
            ("hub", hub_line(run.hub_link, run) if run.hub_link else None),
            *(("also at", hub_line(other, run)) for other in run.hub_others),
            ("publishing", run.publishing),
            ("attempts", str(run.attempts)),
            ("workers", workers),
            ("scale", workers_of(run) if run.workers_reason else None),
        ]
    )
    if run.time:
        _print_time(run.time)
    if run.fast_paths:
        rows = [[path.name, "on" if path.used else "off", path.reason] for path in run.fast_paths]
        print_table(["train.", "is", "~why"], rows, "Fast paths")
    events = [[fmt.moment(event.at), event.kind, event.message] for event in run.events]
    print_table(["time", "event", "~detail"], events, "History")
