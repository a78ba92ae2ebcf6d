"""One drill, from an empty folder to the list of what went wrong."""

import random
import re
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

from tests.drill import audit
from tests.drill.faults import Faults
from tests.drill.jobs import Jobs
from tests.drill.ledger import Ledger, patiently
from tests.drill.resizes import Resizes
from tests.drill.site import USERS, Site

BACKLOG = 6  # users go on submitting, so that faults hit submits too
HANG_SECONDS, STALL_SECONDS = 15, 240
DISK_BYTES, DISK_BYTES_A_RUN = 64 * 2**20, 2**20


@dataclass
class Findings:
    faults: Counter = field(default_factory=Counter)
    outcomes: Counter = field(default_factory=Counter)
    states: Counter = field(default_factory=Counter)
    jobs: Counter = field(default_factory=Counter)
    problems: list = field(default_factory=list)


class Drill:
    def __init__(self, site, seed, say):
        self._site, self._rng, self._say = site, random.Random(seed), say
        self._ledger, self._findings = Ledger(site), Findings()
        self._faults = Faults(site, self._ledger, random.Random(self._rng.random()))
        self._jobs = Jobs(site, random.Random(seed))
        self._resizes = Resizes(site, self._jobs, random.Random(seed))
        self._faults.by_name |= self._resizes.by_name
        self._submits, self._submitter = [], ThreadPoolExecutor(1)
        self._progress, self._progressed_at = None, time.monotonic()

    def run(self, runs, rounds, without, only):
        """Each round has every fault once, in a drawn order. The runs are spread evenly among them."""
        self._ledger.train_references()
        self._site.admin.change_settings(hang_seconds=HANG_SECONDS)
        names = list(self._faults.by_name)
        if not self._site.disk.is_mount():
            self._say("the disk is not filled: mounting a small one needs root")
            names.remove("fill the disk")
        if not self._site.caps:
            self._say("no memory cap is passed: that needs a cgroup of its own")
            names.remove("pass a memory cap")
        names = [name for name in names if name not in without and re.search(only, name)]
        faults = [name for _ in range(rounds) for name in self._round(names)]
        for number, fault in enumerate(faults, 1):
            while len(self._submits) < runs * number / len(faults):
                self._submit()
            self._wait(lambda: len(self._ledger.unfinished()) <= BACKLOG)
            self._strike(fault)
        self._wait(lambda: all(each.done() for each in self._submits) and not self._ledger.unfinished())
        for submit in self._submits:
            submit.result()
        return self._audited()

    def _round(self, names):
        """A gang is slow to start, so its faults come together, and one run can take them all."""
        order = self._rng.sample(names, len(names))
        first = min((order.index(name) for name in self._faults.for_a_gang if name in order), default=0)
        return sorted(order, key=lambda name: first if name in self._faults.for_a_gang else order.index(name))

    def _submit(self, recipe=None):
        rng, name = self._rng, f"run-{len(self._submits)}"
        recipe, priority = recipe or rng.choice(("adamw", "muon", "bpe")), rng.choice(("low", "normal"))
        self._submits.append(
            self._submitter.submit(self._ledger.submit, name, recipe, rng.choice(USERS), priority)
        )

    def _strike(self, fault):
        needs_a_gang = fault in self._faults.for_a_gang

        def hit():
            recipes = {
                entry.recipe
                for run in self._ledger.unfinished()
                if (entry := self._ledger.entries.get(run.id))
            }
            if not ("gang" in recipes if needs_a_gang else recipes) and self._submits[-1].done():
                self._submit("gang" if needs_a_gang else None)
            if fault.endswith("gc") and not self._submits[-1].done():
                return None  # It would take an upload whose run is not there yet, as `--keep-days 0` says.
            if fault == "kill the head":
                self._jobs.note_the_heads_death(self._ledger.unfinished())
            return self._faults.by_name[fault]()

        self._jobs.submit()
        time.sleep(self._rng.uniform(0, 1.5))
        self._say(f"{fault}: {self._wait(hit)}")
        self._findings.faults[fault] += 1

    def _wait(self, condition):
        """Meanwhile users resume what is paused, by them or by a full disk."""
        while not (result := condition()):
            unfinished = self._ledger.unfinished()
            for run in (run for run in unfinished if run.state == "paused"):
                patiently(lambda run=run: self._ledger.owner_of(run).resume(run.id))
            if (progress := [(run.id, run.step) for run in unfinished]) != self._progress:
                self._progress, self._progressed_at = progress, time.monotonic()
            stalled = [f"{run.name} is {run.state}: {run.reason}" for run in unfinished]
            assert time.monotonic() < self._progressed_at + STALL_SECONDS, f"nothing moves: {stalled}"
            time.sleep(0.3)
        return result

    def _wrong_runs(self):
        resizes = self._resizes
        return [
            *audit.wrong_runs(self._site, self._ledger, resizes.runs),
            *resizes.wrong(),
            *self._jobs.wrong(),
        ]

    def _audited(self):
        site, findings = self._site, self._findings
        for run in (site.admin.show(run.id) for run in site.admin.runs()):
            if run.id in self._ledger.entries or run.id in self._resizes.runs:
                findings.states[str(run.state)] += 1
                findings.outcomes.update(str(attempt.outcome) for attempt in run.history)
            else:
                findings.jobs[run.kind if run.exit_code is not None else "lost with their machine"] += 1
        findings.problems += self._wrong_runs()
        self._wait(lambda: not site.admin.status().storage.pending_runs)
        site.admin.change_settings(warm_seconds=0)
        findings.problems += audit.once_settled(audit.left_workers, site)
        findings.problems += audit.once_settled(audit.left_files, site)
        site.service.cli("down")
        findings.problems += audit.once_settled(audit.left_after_down, site)
        site.lose_the_home()
        site.up()
        findings.problems += (f"from the archive, {each}" for each in self._wrong_runs())
        return findings


def drill(folder, seed, runs, rounds, say=print, without=(), only=""):
    with Site(folder, DISK_BYTES + runs * DISK_BYTES_A_RUN) as site:
        return Drill(site, seed, say).run(runs, rounds, without, only)
