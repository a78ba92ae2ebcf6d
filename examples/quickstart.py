"""Trains quickstart.yaml, and prints the ends of its curve and a sample."""

import json
import subprocess
import sys
from pathlib import Path


def raytrain(*arguments: str) -> str:
    done = subprocess.run(
        [sys.executable, "-m", "raytrain_cli", *arguments], stdout=subprocess.PIPE, text=True
    )
    if done.returncode:
        sys.exit(done.returncode)
    return done.stdout


print("Starting the service.", flush=True)
service = json.loads(raytrain("up", "--json"))
try:
    run = json.loads(raytrain("submit", str(Path(__file__).with_suffix(".yaml")), "--wait", "--json"))
    first, *_, last = json.loads(raytrain("metrics", run["id"], "--json"))
    print(f"\nstep {first['step']}: loss {first['loss']:.3f}")
    print(
        f"step {last['step']}: loss {last['loss']:.3f}, validation loss {last['val_loss']:.3f}\n", flush=True
    )
    print(raytrain("sample", run["id"], "def read(self", "--seed", "0"))
    print(f"The run is kept. Look at it with: {Path(sys.executable).with_name('raytrain')} show {run['id']}")
finally:
    if service["started"]:
        raytrain("down")
