"""What the screen of one training shows: a run of the service, or another trainer's log."""

import json
import shlex
import subprocess
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path

from raytrain.diagnose.logs import LogFollower
from raytrain.diagnose.report import diagnose
from raytrain.errors import RaytrainError
from raytrain.metrics import Record
from raytrain.types.findings import Diagnosis
from raytrain.types.lifecycle import State
from raytrain.types.runs import KEPT, TRAINING, RunDetail, Sample
from raytrain.utils import formatting as fmt
from raytrain_cli.connect import SERVICE_IS_DOWN, client, is_service_down
from raytrain_cli.output import one_line
from raytrain_cli.views.runs import hub_line

LOG_LINES = 1000


@dataclass(frozen=True)
class Picture:
    title: str
    state: str
    about: str
    curve: list[Record]
    diagnosis: Diagnosis
    new_lines: list[str] = field(default_factory=list)
    sample: Sample | None = None
    trouble: str | None = None
    is_redacted: bool = False  # it is somebody else's, and has neither log nor samples
    earlier_curves: list[list[Record]] = field(default_factory=list)  # of a script's earlier stages


def service_trouble() -> str | None:
    return SERVICE_IS_DOWN if is_service_down() else None


class FileSubject:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._follower = LogFollower(path)

    def look(self) -> Picture:
        trail = self._follower.look()
        lines = self._follower.lines
        diagnosis = diagnose(trail)
        new_lines = list(lines)
        lines.clear()
        about = f"{trail.format} log" if trail.format else "No line in a known format yet"
        earlier = [stage.records for stage in trail.earlier_stages]
        return Picture(
            self._path.name,
            diagnosis.headline,
            about,
            trail.records,
            diagnosis,
            new_lines,
            earlier_curves=earlier,
        )


class RunSubject:
    """It finds the service anew each time, because a restart may change its port."""

    def __init__(self, run_id: str) -> None:
        self._id = run_id
        self._last_line = 0
        self._own_sample: Sample | None = None

    def look(self) -> Picture:
        service = client()
        insight = service.insight(self._id)
        run = insight.run
        lines = [] if run.is_redacted else service.last_log_lines(self._id, LOG_LINES, self._last_line)
        self._last_line = lines[-1].id if lines else self._last_line
        samples = [sample for sample in (self._own_sample, *insight.samples) if sample]
        return Picture(
            f"{run.name} ({run.id})",
            f"{run.state}: {run.reason}" if run.reason else run.state,
            _about(run),
            insight.curve,
            insight.diagnosis,
            [f"{time.strftime('%H:%M:%S', time.localtime(line.at))} {line.text}" for line in lines],
            max(samples, key=lambda sample: sample.step, default=None),
            None if run.state.is_final else service_trouble(),
            run.is_redacted,
            [stage.curve for stage in insight.earlier_stages],
        )

    def pause_or_resume(self) -> str:
        service = client()
        if service.show(self._id).state is State.PAUSED:
            service.resume(self._id)
            return "Resumed."
        service.pause(self._id)
        return "It pauses after a checkpoint."

    def restart(self) -> str:
        client().restart(self._id)
        return "It starts again from its newest checkpoint."

    def sample(self) -> str:
        """A run that is on no worker is sampled on this machine."""
        run = client().show(self._id)
        if run.kind != TRAINING:
            raise RaytrainError(f"a {run.kind} has no model to sample")
        if run.state is State.RUNNING and run.spec["train"]["sample_tokens"]:
            client().ask_for_a_sample(self._id)
            return "A sample follows the next step."
        command = [sys.executable, "-m", "raytrain_cli", "sample", "--json", "--", self._id]
        done = subprocess.run([*command, run.spec["train"]["sample_prompt"]], capture_output=True, text=True)
        if done.returncode:
            raise RaytrainError(done.stderr.strip().removeprefix("error: "))
        answer = json.loads(done.stdout)
        self._own_sample = Sample(answer["step"], answer["text"])
        return f"Sampled from the checkpoint of step {answer['step']:,}."


def _about(run: RunDetail) -> str:
    whose = f"{one_line(run.owner)}'s run. Its data and its output are private.\n" if run.is_redacted else ""
    return whose + _settings(run)


def _settings(run: RunDetail) -> str:
    if run.kind != TRAINING:
        return shlex.join(run.spec["command"]) if run.kind in KEPT and not run.is_redacted else run.kind
    model = run.spec["model"]
    train = run.spec["train"]
    shape = f"{model['layers']} × {model['hidden']}, {model['heads']} heads, ffn {model['ffn']}"
    vocab = f", vocab {model['vocab']:,}" if model.get("vocab") else ""
    batch = f"batch {train['batch_size']} × {train['seq_len']}"
    repos = [hub_line(repo, run) for repo in (run.hub_link, *run.hub_others) if repo]
    on_the_hub = "".join(f"\nOn the Hub: {line}" for line in repos)
    return f"{fmt.count(run.parameters)} parameters: {shape}{vocab}; {batch}{on_the_hub}"
