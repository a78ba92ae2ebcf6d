"""The fault drill: python -m tests.drill --seed 1 --runs 200 --rounds 3. It needs SeaweedFS."""

import os
import shutil
import tempfile
import time
from pathlib import Path

import typer

import tests.conftest  # noqa: F401 - it keeps every process on this machine
from tests.drill.course import drill


def main(seed: int = 1, runs: int = 200, rounds: int = 3, only: str = ""):
    """With --only, it has just the faults whose names match that regular expression."""
    folder, began = Path(tempfile.mkdtemp(prefix="raytrain-drill-")), time.monotonic()

    def say(text):
        print(f"{time.monotonic() - began:5.0f} s  {text}", flush=True)

    # The plants give logical GPUs a speed, so that runs grow into them.
    os.environ["PYTHONPATH"] = str(Path(__file__).parents[1] / "support/planted")
    os.environ["PLANTED_HOLD"] = str(folder / "hold")
    say(f"seed {seed}, in {folder}")
    findings = drill(folder, seed, runs, rounds, say, only=only)
    for title, counts in (
        ("runs", findings.states),
        ("attempts", findings.outcomes),
        ("other jobs", findings.jobs),
    ):
        say(f"{counts.total()} {title}: {', '.join(f'{n} {what}' for what, n in counts.most_common())}")
    for line in (*findings.problems, f"{findings.faults.total()} faults, {len(findings.problems)} problems"):
        say(line)
    if findings.problems:
        raise typer.Exit(1)
    shutil.rmtree(folder)


typer.run(main)
