"""A real service in a home of its own, driven through the real command."""

import hashlib
import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from raytrain import Client
from raytrain.home import Home
from raytrain.runtime.service.processes import marked
from raytrain.spec.yaml_text import write_yaml
from tests.support.samples import tiny_values, without_clock, write_corpus

RAYTRAIN = str(Path(sys.executable).with_name("raytrain"))
NO_REAL_GPUS = {"CUDA_VISIBLE_DEVICES": "98,99"}  # Ray refuses more GPUs than this lists
PATIENCE = 300  # seconds for anything that waits on a run: a slow, busy machine takes ten times as long
AS_INSTALLED = {"PLANTED_LEAN_START": "0"}  # Ray with all of its helpers, and every optional import
ENDLESS = "train.steps=10M"  # under the tests, such a run takes ten steps a second at most
# A run that grows. Its reported speed follows its workers, and its curve does not depend on its length.
ELASTIC = (
    ENDLESS,
    "project=scales",
    "resources={gpu: 1, workers: auto}",
    "schedule={kind: constant, warmup: 10}",
    "optimizer={name: adamw, lr: 1e-3, shard: true}",
    "train.batch_size=5",
)
HELD_STEP = 25
LONG_STEPS = 100
# For a fault that hits while it is `held`. It has dropout, so that the random state matters.
LONG = (
    f"train.steps={LONG_STEPS}",
    "optimizer.name=adamw",
    "train.eval_every=40",
    "checkpoint.every=20",
    "model.config.attention_dropout=0.1",
)


def eventually(condition, seconds=PATIENCE, pause=None):
    """Each question takes the cores from Ray's workers, so a long wait asks less often."""
    began = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - began
        assert waited < seconds, f"still false after {seconds} s"
        time.sleep(min(0.5, max(0.15, waited / 10)) if pause is None else pause)
    return result


@contextmanager
def held(step=HELD_STEP):
    """Meanwhile runs crawl after that step, so that none ends that has 50 more to take."""
    path = Path(os.environ["PLANTED_HOLD"])
    draft = path.with_suffix(".draft")
    draft.write_text(str(step))
    draft.replace(path)
    try:
        yield
    finally:
        path.unlink()


class Service:
    def __init__(self, folder, home=None, env=None, prefix=()):
        self.prefix = prefix
        self.folder, self.home = folder, Home(home or folder / "home")
        self.env = os.environ | {"RAYTRAIN_HOME": str(self.home.root), "RAYTRAIN_USER": "alice"} | (env or {})
        self.corpus = write_corpus(folder / "corpus.txt")
        self.spec = folder / "tiny.yaml"
        values = tiny_values("corpus.txt")
        values["data"]["validation_bytes"] = 1000  # Or a validation would take longer than the run's steps.
        self.spec.write_text(write_yaml(values))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cli("down")

    def popen(self, *arguments):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [*self.prefix, RAYTRAIN, *map(str, arguments)], env=self.env, cwd=self.folder, text=True, **pipes
        )

    def cli(self, *arguments, code=0):
        with self.popen(*arguments) as process:
            try:
                out, err = process.communicate(timeout=PATIENCE)
            finally:
                process.kill()
        assert process.returncode == code, f"{arguments}: exit {process.returncode}\n{out}\n{err}"
        assert "Traceback" not in err, err
        return subprocess.CompletedProcess(arguments, code, out, err)

    def json(self, *arguments, code=0):
        at = arguments.index("--") if "--" in arguments else len(arguments)
        return json.loads(self.cli(*arguments[:at], "--json", *arguments[at:], code=code).stdout)

    def up(self, *options):
        self.client = Client(self.json("up", *options)["url"], self.home.token)
        return self

    def submit(self, *overrides, owner="alice"):
        return self.client.submit(self.spec, overrides, owner=owner).id

    def until(self, run, condition):
        def check():
            current = self.client.show(run)
            is_met = condition(current)
            assert is_met or not current.state.is_final, (
                f"{current.state}: {current.reason}\n{self.log(run)[-2000:]}"
            )
            return is_met and current

        return eventually(check)

    def reach(self, run, step):
        return self.until(run, lambda current: current.state == "running" and current.step >= step)

    def reach_checkpoint(self, run):
        """Returns once the run has a checkpoint, and steps after it that a fault would lose."""
        self.until(run, lambda _: self.client.checkpoints(run).steps)
        return self.reach(run, HELD_STEP)

    def finish(self, run):
        return self.until(run, lambda current: current.state == "succeeded")

    def log(self, run):
        return "\n".join(line.text for line in self.client.logs(run))

    def result(self, run):
        """The curve and the final weights."""
        self.finish(run)
        with tempfile.TemporaryDirectory() as folder:
            self.client.export(run, folder)
            weights = hashlib.sha256(Path(folder, "model.safetensors").read_bytes()).hexdigest()
        return without_clock(self.client.metrics(run)), weights

    def clear(self):
        for run in self.client.runs(["preparing", "queued", "running", "paused"]):
            self.client.cancel(run.id)
        eventually(lambda: not any(worker.runs for worker in self.client.status().workers))

    def processes(self, title=""):
        return titled(marked(self.home.last_service().mark), title)

    def in_ray(self, code):
        """What the code prints, in a driver on the embedded cluster and in the service's namespace."""
        (raylet,) = self.processes("raylet/raylet")
        address = next(part for part in raylet.cmdline() if part.startswith("--gcs-address=")).partition("=")[
            2
        ]
        env = {name: value for name, value in raylet.environ().items() if name != "RAYTRAIN_SERVICE_MARK"}
        start = (
            f"import ray\nray.init({address!r}, namespace='raytrain-{self.home.id}', log_to_driver=False)\n"
        )
        done = subprocess.run(
            [sys.executable, "-c", start + code], env=env, capture_output=True, text=True, timeout=120
        )
        assert done.returncode == 0, done.stderr
        return done.stdout.strip()


def titled(processes, title):
    def matches(process):
        try:
            return title in " ".join(process.cmdline())
        except psutil.Error:
            return False

    return [process for process in processes if matches(process)]
