"""Runs that grow and shrink on the head's two GPUs, and the kills that hit them in the middle of it."""

from functools import partial

import psutil

from raytrain.store import Store
from tests.drill.faults import ACTORS, kill
from tests.drill.ledger import patiently
from tests.support.service import ELASTIC, eventually

ROUNDING = 1e-3


class Resizes:
    """Each fault has a run of its own, which is stopped once it has recovered."""

    def __init__(self, site, jobs, rng):
        self._site = site
        self._jobs = jobs
        self._rng = rng
        self._curves_alone = {}
        self.runs = set()
        self.by_name = {
            "kill a rank of a growth": partial(self._strike, self._kill_a_new_rank),
            "kill the scheduler in a growth": partial(self._strike, self._kill_the_scheduler),
            "kill a worker in a growth's pause": partial(self._strike, self._kill_in_the_pause),
            "kill a rank of a shrink": partial(self._strike, self._kill_a_shrinking_rank),
        }

    def _submit(self, *changes):
        site = self._site
        key = f"resized-{len(self.runs)}"
        changes = (*ELASTIC, *changes, f"name={key}")
        run = patiently(lambda: site.members["a"].submit(site.service.spec, changes, request_key=key)).id
        self.runs.add(run)
        return run

    def _strike(self, fault):
        admin = self._site.admin
        head = eventually(
            lambda: [each for each in patiently(admin.status).workers if each.device == "gpu:0"]
        )[0]
        patiently(
            lambda: admin.drain(head.node, drained=False)
        )  # An earlier kill may have barred gangs there.
        run = self._submit()
        hit = fault(run)
        before = patiently(lambda: admin.show(run))
        self._site.service.until(
            run, lambda now: now.step > before.step + 10 and now.workers and not now.reason
        )
        patiently(lambda: admin.stop(run))
        stopped = self._site.service.until(run, lambda now: now.state == "stopped")
        alone = self._submit(f"train.steps={stopped.step}", "resources.workers=1")
        self._curves_alone[run] = self._site.service.result(alone)[0]
        return f"{hit}; its attempts: {', '.join(each.outcome for each in stopped.history)}"

    def _attempt_once(self, run, is_met):
        """The API tells of a resize too late, and of its new ranks not at all."""
        attempts = Store(self._site.service.home.store_file).attempts
        return eventually(lambda: next(filter(is_met, attempts.open(run)), None), pause=0.02)

    def _new_ranks(self, run):
        return self._attempt_once(run, lambda each: each.next_slots and len(each.helpers) > 1).helpers[1:]

    def _kill_one_of(self, workers):
        pid = self._rng.choice(workers).pid
        kill([psutil.Process(pid)] if psutil.pid_exists(pid) else [])
        return f"process {pid}"

    def _kill_a_new_rank(self, run):
        hit = self._kill_one_of(self._new_ranks(run))
        self._site.service.until(run, lambda now: any("did not form" in each.message for each in now.events))
        return hit

    def _kill_the_scheduler(self, run):
        self._new_ranks(run)
        kill(self._site.cluster.processes(ACTORS["scheduler"]))
        self._attempt_once(run, lambda each: each.borrowed_gpus and each.has_begun)
        return "the run grew all the same"

    def _kill_in_the_pause(self, run):
        ranks = self._new_ranks(run)
        attempt = self._attempt_once(run, lambda each: each.is_yielding or each.borrowed_gpus)
        return self._kill_one_of([attempt.helpers[0], *ranks] if attempt.helpers else ranks)

    def _kill_a_shrinking_rank(self, run):
        grown = self._attempt_once(run, lambda each: each.borrowed_gpus and each.has_begun)
        self._jobs.submit()
        self._attempt_once(run, lambda each: each.is_yielding or each.id != grown.id)
        return self._kill_one_of(grown.workers)

    def wrong(self):
        for run, alone in self._curves_alone.items():
            curve = self._site.admin.metrics(run)
            if [record["step"] for record in curve] != [record["step"] for record in alone]:
                yield f"resized run {run} does not have each step once"
            elif any(
                abs(one["loss"] - other["loss"]) > ROUNDING for one, other in zip(curve, alone, strict=True)
            ):
                yield f"resized run {run} has another curve"
