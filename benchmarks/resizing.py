"""A run takes two GPUs, gives one to each of some newcomers and takes it back: its pauses, and their waits.

Without two cards the GPUs are logical ones, each with a core behind it.
"""

import argparse
import os
import time
from collections.abc import Callable
from statistics import median

from raytrain import Client
from raytrain.home import Home
from raytrain.runtime.service import launcher
from raytrain.types.runs import RunDetail
from raytrain.utils.scratch import scratch_folder
from raytrain_cli.selftest.machine import count_cards
from raytrain_cli.selftest.runs import ELASTIC, TINY, pauses_of

SPEC = {
    "model": {"preset": "nano"},
    "data": {"sources": [{"builtin": "python-stdlib"}], "tokenizer": "bytes"},
    "train": {"steps": 10**6, "seq_len": 128, "batch_size": 16, "compile": False, "log_every": 1},
    "resources": {"workers": "auto", "gpu": 1},
}
WAIT_SECONDS = 300


def until(client: Client, run_id: str, is_met: Callable[[RunDetail], object]) -> RunDetail:
    deadline = time.monotonic() + WAIT_SECONDS
    while not is_met(run := client.show(run_id)):
        if run.state.is_final or time.monotonic() > deadline:
            raise SystemExit("\n".join([*(event.message for event in run.events), str(run.workers_reason)]))
        time.sleep(0.5)
    return run


def trains_on_two(run: RunDetail) -> bool:
    first_step = run.history[-1].first_step if run.history else None
    return len(run.workers) == 2 and first_step is not None and run.step > first_step + 30


def measure(client: Client, changes: list[str], newcomers: int) -> None:
    run_id = client.submit(SPEC, changes).id
    run = until(client, run_id, trains_on_two)
    for _ in range(newcomers):
        newcomer = client.wait(client.submit(SPEC, [*TINY, "resources.workers=1"]).id)
        assert newcomer.time
        print(
            f"a newcomer waited {newcomer.time.seconds['waiting']:.1f} s for its GPU, and its worker "
            f"then took {newcomer.time.seconds['starting']:.1f} s to start"
        )
        run = until(
            client, run_id, lambda now, before=run: now.attempts > before.attempts and trains_on_two(now)
        )
    client.cancel(run_id)
    speeds = {record["step"]: record.get("tokens_per_second", 0) for record in client.metrics(run_id)}
    for span, pause in zip(client.provenance(run_id).sizes, [0.0, *pauses_of(client, run)], strict=True):
        speed = median(speeds[step] for step in range(span.first_step, span.last_step + 1) if step in speeds)
        print(f"workers: {span}, at {speed:,.0f} tokens/s, after a pause of {pause:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("overrides", nargs="*", help="changes to the run's spec, such as train.compile=true")
    parser.add_argument("--newcomers", type=int, default=2)
    options = parser.parse_args()
    has_cards = count_cards() >= 2
    with scratch_folder() as folder:
        os.environ["RAYTRAIN_NODE_CACHE"] = str(folder / "node")
        home = Home(folder / "home")
        service, _ = launcher.start(home, launcher.Options(gpus=2))
        try:
            client = Client(service.url, home.token)
            client.change_settings(min_run_seconds=0)
            measure(client, [*(ELASTIC if has_cards else ()), *options.overrides], options.newcomers)
        finally:
            launcher.stop(home)


if __name__ == "__main__":
    main()
