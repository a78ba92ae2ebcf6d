"""cluster/slurm.sbatch under a real Slurm: python -m tests.slurm [--nodes 2].

It needs root, Debian's slurm-wlm, and a network of its own with loopback alone.
"""

import shutil
import tempfile
import time
from pathlib import Path

import typer

import tests.conftest  # noqa: F401 - it keeps every process on this machine
from raytrain.spec import load_spec
from raytrain.spec.yaml_text import write_yaml
from tests.slurm.site import Slurm
from tests.support.service import LONG, Service, eventually

SCRIPT = Path(__file__).parents[2] / "cluster/slurm.sbatch"
# Slurm counts in minutes, and looks at its limits every 30 s. So an allocation trains for under a minute.
ALLOCATION = ("--time=2", "--signal=B:USR1@50", "--cpus-per-task=2", "--mem=6000")


def main(nodes: int = 1, steps: int = 16_000):
    folder, began = Path(tempfile.mkdtemp(prefix="raytrain-slurm-")), time.monotonic()
    folder.chmod(0o755)
    print(f"in {folder}", flush=True)
    changes = [
        *LONG,
        f"train.steps={steps}",
        "checkpoint.every=1000",
        f"resources.workers={nodes}",
        "resources.cpus=2",
    ]
    with Service(folder) as service:
        spec = folder / "long.yaml"
        spec.write_text(write_yaml(load_spec(service.spec, changes).spec.to_json()))
        with Slurm(folder, nodes) as slurm:
            job = slurm.run(
                "sbatch", "--parsable", f"--nodes={nodes}", *ALLOCATION, SCRIPT, spec, cwd=folder
            ).strip()
            eventually(lambda: slurm.job(job)["JobState"] in ("COMPLETED", "FAILED", "TIMEOUT"), 1800, 2)
            ended = slurm.job(job)
        print((folder / f"slurm-{job}.out").read_text())
        assert ended["JobState"] == "COMPLETED", ended
        service.up("--cpus", 2 * nodes, "--gpus", 0, "--archive", folder / "raytrain-archive")
        (run,) = service.client.runs()
        history = service.client.show(run.id).history
        starts = [attempt.first_step for attempt in history]
        print(f"{int(ended['Restarts']) + 1} allocations, whose attempts began at steps {starts}")
        assert len(history) > 2, "the run did not outlast two allocations: raise --steps"
        assert {attempt.outcome for attempt in history[:-1]} == {"yielded"}
        undisturbed = service.client.wait(service.client.submit(spec).id).id
        assert service.result(run.id) == service.result(undisturbed), "its curve or its model is another"
    print(f"The curve and the weights are an undisturbed run's. It took {time.monotonic() - began:.0f} s.")
    shutil.rmtree(folder)


typer.run(main)
