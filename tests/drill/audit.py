"""What must hold after a drill. Each function yields what does not."""

import json
import sys
import tempfile
import time

from raytrain.handover import KEEPER_MODULE
from raytrain.runtime.service.processes import marked
from raytrain.types.runs import KEPT
from tests.support.service import titled

SETTLE_SECONDS = 45
LATE_STEPS = 150  # that a tiny run can take between two reports
_WORKERS = ("ray::Trainer", "RayTrainWorker", "TrainController", "SynchronizationActor")
_LIST_WHAT_LIVES = """
import json, sys, ray
ray.init(sys.argv[1], log_to_driver=False)
actors = [a["ActorClassName"] for a in ray._private.state.actors().values() if a["State"] != "DEAD"]
groups = [key for key, group in ray.util.placement_group_table().items() if group["state"] != "REMOVED"]
print(json.dumps([*(f"the actor {name}" for name in actors), *(f"placement group {key}" for key in groups)]))
"""


def once_settled(check, *arguments):
    """Clearing up takes the service a few seconds."""
    deadline = time.monotonic() + SETTLE_SECONDS
    while (found := list(check(*arguments))) and time.monotonic() < deadline:
        time.sleep(0.5)
    return found


def wrong_runs(site, ledger, judged_elsewhere):
    stored = {run.id for run in site.admin.runs() if run.kind not in KEPT} - judged_elsewhere
    yield from (f"run {run} was accepted, and is gone" for run in ledger.entries.keys() - stored)
    yield from (f"run {run} was never submitted" for run in stored - ledger.entries.keys())
    for run_id in stored & ledger.entries.keys():
        run, entry = site.admin.show(run_id), ledger.entries[run_id]
        outcomes = [attempt.outcome for attempt in run.history]
        # A stop may reach a worker that is at its last step already.
        is_too_late = (
            entry.state == "stopped"
            and run.state == "succeeded"
            and run.step - entry.stopped_from < LATE_STEPS
        )
        if run.state != entry.state and not is_too_late:
            yield f"{run.name} is {run.state} ({run.reason}), and should be {entry.state}"
        elif None in outcomes or outcomes.count("finished") != (run.state == "succeeded"):
            yield f"{run.name} did not end once: {outcomes}"
        elif run.state == "succeeded":
            pairs = zip(
                ("curve", "model"), site.service.result(run_id), ledger.references[entry.recipe], strict=True
            )
            yield from (
                f"{run.name} has another {what}" for what, own, undisturbed in pairs if own != undisturbed
            )
        elif run.state == "stopped":
            yield from _wrong_stop(site, run, entry, ledger.references[entry.recipe][0])


def _wrong_stop(site, run, entry, reference):
    curve = site.admin.metrics(run.id)
    if [record["loss"] for record in curve] != [record["loss"] for record in reference[: run.step]]:
        yield f"{run.name} has another curve"
    if run.step < entry.stopped_from or curve[-1].get("val_loss") != run.val_loss or run.val_loss is None:
        yield f"{run.name} was not scored at its step {run.step}"
    with tempfile.TemporaryDirectory() as folder:
        if site.admin.export(run.id, folder) != run.step:
            yield f"{run.name} has no model of its step {run.step}"


def left_workers(site):
    yield from (f"a process is left: {title}" for title in _WORKERS for _ in site.cluster.processes(title))


def left_files(site):
    home = site.service.home
    found = [*home.scratch.glob("*"), *home.runs.glob("*/staging/*"), *home.root.rglob(".*")]
    found += [
        path for path in site.temporary.iterdir() if path.name.startswith((".raytrain", "raytrain", "tmp"))
    ]
    for cache in map(site.node_cache, site.nodes):
        found += [*cache.glob("checkpoints/*"), *cache.glob("shards/.*")]
    yield from (f"a temporary file is left: {path.relative_to(site.folder)}" for path in found)


def left_after_down(site):
    yield from (f"process {process.pid} is left" for mark in site.marks for process in marked(mark))
    yield from (f"keeper {each.pid} is left" for each in titled(site.users_processes(), KEEPER_MODULE))
    living = json.loads(site.cluster.run(sys.executable, "-c", _LIST_WHAT_LIVES, site.cluster.address))
    yield from (f"{each} is left" for each in living)
