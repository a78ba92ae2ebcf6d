"""What goes wrong. Each fault says what it hit, or None if there was nothing to hit yet."""

import errno
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import psutil

from raytrain import RaytrainError
from raytrain.artifacts.checkpoints import CheckpointFolder
from raytrain.runtime.service.processes import is_alive, kill_marked
from tests.drill.ledger import CHECKPOINT_STEPS, patiently
from tests.drill.site import NODES
from tests.support.homes import HARMS, flip_a_byte
from tests.support.service import eventually

ACTORS = {"scheduler": "ray::Scheduler", "recorder": "ray::Recorder", "token cache": "ray::CacheActor"}
PROGRAMS = {"API": "raytrain.server.serving", "uploader": "raytrain.runtime.uploader"}

# It grows until the kernel has killed a process. Ray marks its workers as the first to go.
_BALLOON = """
from raytrain.utils.memory import oom_kills
before, held = oom_kills(), []
while oom_kills() == before:
    held.append(bytearray(b"x") * 2**25)
"""


def kill(processes):
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    return len(processes)


class Faults:
    def __init__(self, site, ledger, rng):
        self._site, self._ledger, self._rng = site, ledger, rng
        self._own_runs, self._hit = 0, set()
        self.by_name = {
            "kill a worker": partial(self._signal_a_worker, psutil.Process.kill),
            "freeze a worker": partial(self._signal_a_worker, psutil.Process.suspend),
            "kill a rank": self._kill_a_rank,
            "kill a gang's leader": self._kill_a_leader,
            "kill a node": self._kill_a_node,
            "kill the head": self._kill_the_head,
            **{f"kill the {name}": partial(self._kill_an_actor, title) for name, title in ACTORS.items()},
            **{f"kill the {name}": partial(self._kill_a_program, title) for name, title in PROGRAMS.items()},
            "kill the service": self._kill_the_service,
            "stop the archive": self._stop_the_archive,
            "fill the disk": self._fill_the_disk,
            "hang the scheduler": self._hang_the_scheduler,
            "pass a memory cap": self._pass_a_memory_cap,
            "damage a checkpoint": self._damage_a_checkpoint,
            "damage a model, and gc": self._damage_a_model_and_gc,
            "stop": self._stop,
            "stop and kill": partial(self._stop, then=kill),
            "pause": self._pause,
            "preempt": self._preempt,
            "cancel": self._cancel,
            "cancel and retry": self._cancel_and_retry,
        }
        self.for_a_gang = {"kill a rank", "kill a gang's leader"}

    def _victim(self, workers=None):
        """A run that has taken a step in an attempt that no fault has hit. A gang has a checkpoint too."""
        candidates = []
        for run in patiently(lambda: self._site.admin.runs(["running"])):
            run = patiently(partial(self._site.admin.show, run.id))
            last = run.history[-1]
            is_under_way = not last.outcome and last.first_step is not None and run.step > last.first_step
            is_fresh = run.id in self._ledger.entries and (run.id, run.attempts) not in self._hit
            is_wanted = workers is None or (workers == len(run.workers) and run.step > CHECKPOINT_STEPS + 5)
            if is_under_way and is_fresh and is_wanted and not run.request:
                candidates.append(run)
        if not candidates:
            return None
        victim = self._rng.choice(candidates)
        self._hit.add((victim.id, victim.attempts))
        return victim

    def _signal_a_worker(self, send, workers=None):
        with suppress(psutil.NoSuchProcess):
            if run := self._victim(workers):
                send(psutil.Process(self._rng.choice(run.workers).pid))
                return f"{run.name} at step {run.step}"
        return None

    def _kill_a_rank(self):
        return self._signal_a_worker(psutil.Process.kill, workers=2)

    def _kill_a_leader(self):
        run = self._victim(workers=2)
        return run and kill(self._site.cluster.processes("ray::Trainer")) and f"{run.name} at step {run.step}"

    def _kill_a_node(self):
        self._kill_all_on(name := self._rng.choice(NODES))
        self._site.start_node(name)
        return name

    def _kill_the_head(self):
        """The workers outlive it for a while. Then all starts again, in the order of Ray's launcher."""
        if not (run := self._victim()):
            return None
        self._kill_all_on("head")
        self._site.service.cli("down")
        self._site.start_head()
        self._site.up()
        for name in NODES:
            self._kill_all_on(name)
            self._site.start_node(name)
        return f"while {run.name} was at step {run.step}"

    def _kill_all_on(self, node):
        while kill(self._site.processes_on(node)):
            time.sleep(0.1)

    def _kill_an_actor(self, title):
        return kill(self._site.cluster.processes(title)) and title

    def _kill_a_program(self, title):
        return kill(self._site.service.processes(title)) and title

    def _kill_the_service(self):
        kill_marked(self._site.marks[-1])
        self._site.up()
        return "it is up again"

    def _stop_the_archive(self):
        self._site.s3.kill()
        time.sleep(seconds := self._rng.uniform(1, 6))
        self._site.s3.start()
        return f"for {seconds:.1f} s"

    def _fill_the_disk(self):
        """It stays full, whatever the service frees."""
        path, seconds = self._site.disk / "filler", self._rng.uniform(1, 5)
        with path.open("wb", buffering=0) as filler:
            until = None
            while until is None or time.monotonic() < until:
                try:
                    filler.write(bytes(2**22))
                except OSError as error:
                    assert error.errno == errno.ENOSPC
                    until = until or time.monotonic() + seconds
                    time.sleep(0.5)
        path.unlink()
        return f"for {seconds:.1f} s"

    def _hang_the_scheduler(self):
        with suppress(psutil.NoSuchProcess):
            for process in self._site.cluster.processes(ACTORS["scheduler"]):
                loops = {loop.name: loop.state for loop in patiently(self._site.admin.status).loops}
                if loops["scheduler"] == "ok":
                    process.suspend()
                    began = time.monotonic()
                    eventually(lambda process=process: not is_alive(process), 60)
                    return f"it was ended after {time.monotonic() - began:.0f} s"
        return None

    def _pass_a_memory_cap(self):
        if not (run := self._victim()):
            return None
        for name in (name for name, node in self._site.nodes.items() if node == run.workers[0].node):
            subprocess.run([*self._site.caps[name].prefix, sys.executable, "-c", _BALLOON], timeout=120)
            return f"on {name}, under {run.name}"
        return None

    def _damage_a_checkpoint(self):
        """A paused run's newest. Half of the time the archive's is hit too, so the one before is used."""
        if not (run := self._victim(workers=1)):
            return None
        try:
            patiently(lambda: self._ledger.owner_of(run).pause(run.id))
        except RaytrainError as error:
            assert "is over" in str(error)
            return None
        admin, folder = self._site.admin, CheckpointFolder(self._site.service.home.checkpoints(run.id))
        eventually(lambda: patiently(lambda: admin.show(run.id)).state != "running")
        eventually(lambda: not self._site.is_pending(run.id))
        if patiently(lambda: admin.show(run.id)).state != "paused" or len(steps := folder.steps()) < 2:
            return None
        path = self._rng.choice(sorted(folder.path(steps[0]).iterdir()))
        self._rng.choice(HARMS)(path)
        if is_in_both := self._rng.random() < 0.5:
            self._site.damage_in_the_archive(path)
        return f"{run.name}'s {path.name} of step {steps[0]}" + ", in the archive too" * is_in_both

    def _damage_a_model_and_gc(self):
        """One of the two copies of a finished run's weights. Then `gc` goes over every run that is over."""
        admin, home = self._site.admin, self._site.service.home
        for run in patiently(lambda: admin.runs(["succeeded"])):
            path = CheckpointFolder(home.checkpoints(run.id)).path(run.step) / "model.safetensors"
            if run.id in self._ledger.entries and path.exists() and not self._site.is_pending(run.id):
                break
        else:
            return None
        if is_in_the_archive := self._rng.random() < 0.5:
            self._site.damage_in_the_archive(path)
        else:
            flip_a_byte(path)
        removals = patiently(lambda: admin.collect_garbage(0))
        eventually(lambda: not self._site.is_pending(run.id))
        place = "the archive" if is_in_the_archive else "the home"
        return f"{run.name}'s in {place}, and {len(removals)} things were removed"

    def _stop(self, then=len):
        if not (run := self._victim()):
            return None
        asked = patiently(lambda: self._ledger.owner_of(run).stop(run.id))
        if not asked.request:
            return None
        with suppress(psutil.NoSuchProcess):
            then([psutil.Process(run.workers[0].pid)])
        entry = self._ledger.entries[run.id]
        entry.state, entry.stopped_from = "stopped", asked.step
        return f"{run.name} at step {asked.step}"

    def _pause(self):
        try:
            run = self._victim()
            return run and patiently(lambda: self._ledger.owner_of(run).pause(run.id)).name
        except RaytrainError as error:
            assert "is over" in str(error)
            return None

    def _preempt(self):
        if not self._victim():
            return None
        self._own_runs += 1
        return self._ledger.submit(f"urgent-{self._own_runs}", "muon", "a", "high")

    def _cancel(self):
        run = self._victim()
        if run and patiently(lambda: self._ledger.owner_of(run).cancel(run.id)).state == "cancelled":
            self._ledger.entries[run.id].state = "cancelled"
            return run.id
        return None

    def _cancel_and_retry(self):
        if run_id := self._cancel():
            entry = self._ledger.entries[run_id]
            patiently(lambda: self._site.members[entry.user].retry(run_id))
            entry.state = "succeeded"
        return run_id
