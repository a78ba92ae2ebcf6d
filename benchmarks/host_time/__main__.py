"""The most steps a second that the service could give a GPU: `nano`, with steps that take no time."""

import argparse
import os
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.speed.rounds import alternate, ratios, spread
from raytrain import Client
from raytrain.home import Home
from raytrain.runtime.service import launcher
from raytrain.types.runs import RunDetail

STEPS = 4000
PACKED_RUNS = 16
SPEC = {
    "recipe": "tuned",
    "model": {"preset": "nano"},
    # This share gives a validation its full megabyte of text.
    "data": {"sources": [{"builtin": "python-stdlib"}], "validation": 0.12},
    "train": {"steps": STEPS, "batch_size": 32, "compile": False, "cuda_graph": True},
    "resources": {"gpu": 1 / PACKED_RUNS, "memory": "256MB"},
}
BARE = ("data.validation=0", f"checkpoint.every={STEPS}")


def finished(client: Client, run_id: str) -> RunDetail:
    run = client.wait(run_id)
    assert run.state == "succeeded", run.reason
    assert run.attempts == 1, run.history
    return run


def milliseconds_a_step(client: Client, *changes: str) -> float:
    """From the attempt's start to its end, so with its capture, its last checkpoint and its last sample."""
    run = finished(client, client.submit(SPEC, changes).id)
    assert run.time
    print(f"  {' '.join(changes) or 'the defaults'}: {run.time.seconds}", flush=True)
    return 1000 * run.seconds / run.step


def steps_a_second_together(client: Client) -> float:
    submitted = [client.submit(SPEC, [f"train.seed={seed}"]).id for seed in range(PACKED_RUNS)]
    runs = [finished(client, run_id) for run_id in submitted]
    assert len({run.workers[0].pid for run in runs}) == 1, "the runs did not share one process"
    print(f"  the first of {PACKED_RUNS} together: {runs[0].time and runs[0].time.seconds}", flush=True)
    attempts = [run.history[0] for run in runs]
    seconds = max(each.ended_at or 0 for each in attempts) - min(each.started_at for each in attempts)
    return sum(run.step for run in runs) / seconds


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.host_time", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    os.environ["PYTHONPATH"] = str(Path(__file__).parent / "planted")
    os.environ["CUDA_VISIBLE_DEVICES"] = "99"  # The GPU is a logical one, also where there is a real one.
    with tempfile.TemporaryDirectory(prefix="raytrain-benchmark-") as folder:
        home = Home(Path(folder, "home"))
        service, _ = launcher.start(home, launcher.Options(gpus=1))
        try:
            client = Client(service.url, home.token)
            client.change_settings(share_processes=True)
            sides = {
                "the defaults": partial(milliseconds_a_step, client),
                "no validation, and only the last checkpoint": partial(milliseconds_a_step, client, *BARE),
            }
            alternate(sides, 1)  # This fills the token cache, and warms the worker.
            results = alternate(sides, rounds)
            together = [steps_a_second_together(client) for _ in range(min(3, rounds))]
        finally:
            launcher.stop(home)
    for name, each in results.items():
        print(f"{name}: {spread(each, '.3f')} ms a step")
    print(f"the first over the second: {ratios(*results.values())}")
    print(f"{PACKED_RUNS} runs in one process: {spread(together, ',.0f')} steps/s together")


if __name__ == "__main__":
    main()
