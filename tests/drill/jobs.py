"""The commands and leases that run through the faults, and what each must come to."""

import subprocess
from dataclasses import dataclass

import psutil

from raytrain.runtime.service.processes import is_alive
from tests.drill.ledger import patiently
from tests.drill.site import USERS
from tests.support.service import RAYTRAIN, eventually

WAYS = {"command": ("run",), "lease": ("lease",), "sent": ("run", "--anywhere")}
# It notes each start, with a daemon that it leaves behind.
SCRIPT = "(setsid sleep 3600 & echo $! >> {starts}); sleep {seconds:.1f}; echo done; exit {code}"


@dataclass
class Job:
    way: str
    code: int
    process: subprocess.Popen
    may_be_lost: bool = False  # its keeper was on a machine that died


class Jobs:
    def __init__(self, site, rng):
        self._site, self._rng, self._jobs = site, rng, {}
        self._folder, self._starts = site.folder / "jobs", site.folder / "starts"
        self._folder.mkdir(), self._starts.mkdir()
        (self._folder / "notes.txt").write_text("for the snapshot")

    def submit(self):
        site, rng, way = self._site, self._rng, list(WAYS)[len(self._jobs) % len(WAYS)]
        name, code = f"{way}-{len(self._jobs)}", rng.choice((0, rng.randrange(1, 126)))
        script = SCRIPT.format(starts=self._starts / name, seconds=rng.uniform(2, 15), code=code)
        member = site.members[rng.choice(USERS)]
        eventually(lambda: patiently(member.status).workers)
        process = subprocess.Popen(
            [RAYTRAIN, *WAYS[way], "--gpus", "0.125", "--name", name, "--", "sh", "-c", script],
            env=site.service.env | {"RAYTRAIN_URL": member.url, "RAYTRAIN_TOKEN": member.token},
            cwd=self._folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
        )
        self._jobs[name] = Job(way, code, process)
        eventually(lambda: process.poll() is not None or patiently(lambda: member.runs(name=name)))

    def note_the_heads_death(self, unfinished):
        for job in filter(None, (self._jobs.get(run.name) for run in unfinished)):
            job.may_be_lost |= job.way == "sent"

    def wrong(self):
        admin = self._site.admin
        for name, job in self._jobs.items():
            run, path = admin.show(name), self._starts / name
            daemons = [int(pid) for pid in path.read_text().split()] if path.exists() else []
            is_lost = job.may_be_lost and run.exit_code is None and run.state == "failed"
            if len(daemons) != 1 and not (is_lost and not daemons):
                yield f"{name} started {len(daemons)} times ({run.reason})"
            if any(psutil.pid_exists(pid) and _is_daemon(psutil.Process(pid)) for pid in daemons):
                yield f"{name} left its daemon"
            if is_lost:
                continue
            if (run.exit_code, run.state) != (job.code, "failed" if job.code else "succeeded"):
                yield f"{name} is {run.state} ({run.reason}), and should have exit code {job.code}"
            if job.way == "lease" and job.process.wait(60) != job.code:
                yield f"{name} gave its terminal the exit code {job.process.returncode}"
            if job.way != "lease" and [line.text for line in admin.logs(name)].count("done") != 1:
                yield f"{name} does not have its output once"


def _is_daemon(process):
    return is_alive(process) and process.cmdline() == ["sleep", "3600"]
