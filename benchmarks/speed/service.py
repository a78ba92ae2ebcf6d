"""raytrain's side, through a real service in a home of its own."""

import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from benchmarks.speed.works import LOG_EVERY, Result, Work, speed_of
from raytrain import Client
from raytrain.data.cache.index import CacheIndex
from raytrain.data.loading.loader import DataLoader
from raytrain.data.loading.plans import DataPlan
from raytrain.data.loading.supply import InPlaceSupply
from raytrain.home import Home
from raytrain.runtime.service import launcher
from raytrain.runtime.service.processes import marked
from raytrain.spec import parse_spec
from raytrain.store import Store
from raytrain.types.fast_paths import FAST_PATHS
from raytrain.types.runs import RunDetail

LONG_RUN_STEPS = 100_000  # so that `auto` decides as for a real run


class Service:
    def __init__(self, home: Home) -> None:
        self.home = home
        self._is_up = False

    @contextmanager
    def running(self) -> Iterator[None]:
        """Only while its side is timed, so that the peer has the machine to itself."""
        if self._is_up:
            yield
            return
        self._service, _ = launcher.start(self.home, launcher.Options())
        self.client = Client(self._service.url, self.home.token)
        self._is_up = True
        try:
            yield
        finally:
            self._is_up = False
            launcher.stop(self.home)

    def _finish(self, run_id: str) -> RunDetail:
        run = self.client.wait(run_id)
        assert run.state == "succeeded", run.reason
        return run

    def write_batches(self, work: Work, path: Path) -> None:
        """Those that the service trains on, for the other loops."""
        cheap = ["model.layers=1", *(f"train.{name}=false" for name in FAST_PATHS)]
        run = self._finish(self.client.submit(work.spec(), cheap).id)
        index = CacheIndex(self.home.cache)
        plan = Store(self.home.store_file).runs.data_plan(run.id)
        supply = InPlaceSupply(
            SimpleNamespace(layout=lambda key, *_: index.layout(key)), self.home.cache, print
        )
        loader = DataLoader(parse_spec(run.spec), DataPlan.from_json(plan), supply)
        np.save(path, [loader.batch(step) for step in range(1, work.steps + 1)])

    def _logged_at(self, run_id: str) -> dict[int, float]:
        lines = ((re.match(r"step ([\d,]+)/", line.text), line.at) for line in self.client.logs(run_id))
        return {int(step[1].replace(",", "")): at for step, at in lines if step}

    def train(self, work: Work) -> tuple[Result, float]:
        """The start of a long run. Also the cores that the service's other processes use, with a client."""
        run_id = self.client.submit(work.spec(), [f"train.steps={LONG_RUN_STEPS}"]).id
        watched = self.client.watch(run_id)
        trainer = next(run for run in watched if run.step or run.state.is_final).workers[0]
        others = [process for process in marked(self._service.mark) if process.pid != trainer.pid]
        began = time.monotonic()
        used = -sum(sum(process.cpu_times()[:2]) for process in others)
        next(run for run in watched if run.step > work.steps + LOG_EVERY or run.state.is_final)
        used += sum(sum(process.cpu_times()[:2]) for process in others)
        cores = used / (time.monotonic() - began)
        run = self.client.show(run_id)
        assert run.state == "running", run.reason
        self.client.cancel(run_id)
        self.fast_paths = run.fast_paths
        loss = next(each["loss"] for each in self.client.metrics(run_id) if each["step"] == work.steps)
        return Result(speed_of(work, self._logged_at(run_id)), loss, run.peak_bytes), cores

    def seconds_for_status(self) -> float:
        return self._seconds_for("status")

    def seconds_to_a_commands_start(self) -> float:
        """From before `raytrain run` is started, by the command's own clock."""
        began = time.time()
        run = json.loads(self.command("run", "--json", "--", "date", "+%s.%N"))["id"]
        time.sleep(1)  # so that no client takes a core from it
        self._finish(run)
        return next(float(line.text) for line in self.client.logs(run) if line.is_output) - began

    def command(self, *arguments: str | Path) -> bytes:
        command = [sys.executable, "-m", "raytrain_cli", *arguments]
        home = str(self.home.root)
        return subprocess.run(
            command, env=os.environ | {"RAYTRAIN_HOME": home}, check=True, capture_output=True
        ).stdout

    def _seconds_for(self, *arguments: str | Path) -> float:
        began = time.monotonic()
        self.command(*arguments)
        return time.monotonic() - began

    def seconds_to_first_step(self, work: Work, overrides: Sequence[str]) -> float:
        began = time.time()
        return self._logged_at(self._finish(self.client.submit(work.spec(), overrides).id).id)[1] - began

    def seconds_for_the_command(self, work: Work, overrides: Sequence[str]) -> float:
        spec = self.home.root / "spec.yaml"
        spec.write_text(json.dumps(work.spec()))
        return self._seconds_for("submit", spec, *overrides, "--wait")

    def seconds_for_many(self, work: Work, count: int, overrides: Sequence[str]) -> float:
        began = time.time()
        runs = [self.client.submit(work.spec(), overrides).id for _ in range(count)]
        return max(self._finish(run).finished_at for run in runs) - began
