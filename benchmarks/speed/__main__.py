"""raytrain beside Hugging Face's Trainer and Ray Train, with the same model, batches and precision."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING

import torch

from benchmarks.speed.loops import bare_loop, in_its_own_process, trainer, write_random_batches
from benchmarks.speed.rounds import alternate, ratios, spread
from benchmarks.speed.works import WORKS, Result, Work
from raytrain.training.devices import cpu_has_fast_bf16

if TYPE_CHECKING:
    from benchmarks.speed.service import Service

LOSS_TOLERANCE = 0.03  # as a share; bf16 rounds otherwise in compiled code, and the curves drift apart
SPECIAL_ROWS = ("start", "many", "commands")
H100_FLOPS = 989e12  # dense bf16, SXM; an H200 has the same
Sides = dict[str, Callable[..., Result]]


def loops_of(work: Work, batches: Path, processes: ExitStack) -> Sides:
    return {
        "Trainer": in_its_own_process(processes, trainer, work, batches, False),
        "Trainer, compiled": in_its_own_process(processes, trainer, work, batches, True),
        "bare loop": in_its_own_process(processes, bare_loop, work, batches),
    }


def warm_up(loops: list[Sides]) -> None:
    """Loading and compiling are not timed, so they go side by side."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        for done in [threads.submit(loop, steps=2) for sides in loops for loop in sides.values()]:
            done.result()


def compare_loops(work: Work, sides: Sides, service: "Service | None", rounds: int) -> None:
    busy_cores: list[float] = []

    def through_the_service() -> Result:
        with service.running():
            result, cores = service.train(work)
        busy_cores.append(cores)
        return result

    sides = sides | ({"service": through_the_service} if service else {})
    results = alternate(sides, 1)
    slower, peer = sorted(list(sides)[:2], key=lambda name: results[name][0].tokens_per_second)
    later = {name: sides[name] for name in reversed(sides) if name != slower}
    for name, more in alternate(later, rounds - 1).items():
        results[name] += more
    speeds = {name: [result.tokens_per_second for result in each] for name, each in results.items()}
    for name, (first, *_) in results.items():
        flops = median(speeds[name]) * work.flops_per_token
        share = f" ({flops / H100_FLOPS:.0%} of an H100)" if work.on_gpu else ""
        memory = f", {first.peak_bytes / 1e6:,.0f} MB" if first.peak_bytes else ""
        print(f"  {name}: {spread(speeds[name], ',.0f')} tokens/s, {flops / 1e12:.3g} TFLOP/s{share}", end="")
        print(f", loss {first.loss:.4f}{memory}")
    for name in list(results)[2:]:
        print(f"  {name} / {peer}: {ratios(speeds[name], speeds[peer])}")
    if service:
        print("\n".join(f"  {path}" for path in service.fast_paths))
        print(f"  service / bare loop: {ratios(speeds['service'], speeds['bare loop'])}")
        print(f"  the service's other processes use {spread(busy_cores, '.3f')} cores")
    losses = [result.loss for each in results.values() for result in each]
    assert max(losses) < min(losses) * (1 + LOSS_TOLERANCE), "the sides did not reach the same loss"


def compare_starts(work: Work, batches: Path, service: "Service", rounds: int) -> None:
    from benchmarks.speed.ray_jobs import time_jobs

    short = ["train.steps=2"]
    resources = {"GPU": 1} if work.on_gpu else {"CPU": os.cpu_count() or 1}

    def ours() -> tuple[float, float]:
        with service.running():
            service.seconds_to_first_step(work, short)  # this warms a worker
            return service.seconds_to_first_step(work, short), service.seconds_for_the_command(work, short)

    job = partial(time_jobs, service.home, (replace(work, steps=2), str(batches), 1, resources, False))
    results = alternate({"raytrain": ours, "Ray Train": job}, rounds)
    for index, what in enumerate(("to the first step", "for a 2-step run")):
        mine, theirs = ([pair[index] for pair in each] for each in results.values())
        print(f"  seconds {what}: {spread(mine)}; Ray Train {spread(theirs)}; ratio {ratios(theirs, mine)}")


def time_commands(work: Work, batches: Path, service: "Service", rounds: int) -> None:
    def bare_python() -> float:
        began = time.monotonic()
        subprocess.run([sys.executable, "-c", "import typer"], check=True)
        return time.monotonic() - began

    sides = {
        "Python with Typer": bare_python,
        "raytrain status": service.seconds_for_status,
        "from raytrain run to its command": service.seconds_to_a_commands_start,
    }
    with service.running():
        time.sleep(15)  # until the spare worker has loaded
        seconds = alternate(sides, 5 * rounds)
    for name, each in seconds.items():
        print(f"  {name}: {spread(each, '.3f')} s, {ratios(each, seconds['Python with Typer'])} of the first")


def compare_many(
    work: Work, batches: Path, service: "Service", rounds: int, count: int, all_sides: bool
) -> None:
    from benchmarks.speed.ray_jobs import time_jobs

    def ours(share_processes: bool) -> float:
        with service.running():
            service.client.change_settings(share_processes=share_processes)
            packed = "resources={gpu: auto}" if work.on_gpu else "resources={gpu: 0, cpus: 1}"
            service.seconds_to_first_step(work, ["train.steps=2", packed])
            return service.seconds_for_many(work, count, [packed])

    def theirs(resources: dict[str, float]) -> float:
        return time_jobs(service.home, (work, str(batches), count, resources, False))[1]

    whole, part = (
        ({"GPU": 1}, {"GPU": 1 / count, "CPU": 0}) if work.on_gpu else ({"CPU": os.cpu_count()}, {"CPU": 1})
    )
    mine = {"raytrain": partial(ours, True)}
    peers = {"Ray Train, side by side": partial(theirs, part)}
    if all_sides:
        mine |= {"raytrain, a process each": partial(ours, False)} if work.on_gpu else {}
        peers["Ray Train, in turn"] = partial(theirs, whole)
    seconds = alternate(mine | peers, rounds)
    for name, each in seconds.items():
        print(f"  {name}: {spread(each, ',.1f')} s for {count} runs of {work.steps:,} steps")
    for name, peer in ((name, peer) for name in mine for peer in peers):
        print(f"  {peer} / {name}: {ratios(seconds[peer], seconds[name])}")


def work_of(row: str, has_gpu: bool) -> Work:
    work = WORKS.get(row, WORKS["nano" if has_gpu else "cpu"])
    work = replace(work, bf16=work.bf16 and (work.on_gpu or cpu_has_fast_bf16()))
    return replace(work, steps=2000 if has_gpu else 30) if row == "many" else work


def main() -> None:
    # With several cards, Trainer would take them all through DataParallel.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0]
    has_gpu = torch.cuda.is_available()
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help=f"of {', '.join(WORKS)}, start, many and commands. Default: all that can run"
    )
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument(
        "--loop-only", action="store_true", help="needs only torch, transformers and accelerate"
    )
    parser.add_argument("--runs", type=int, default=16 if has_gpu else 6, help="for the row `many`")
    parser.add_argument(
        "--brief", action="store_true", help="`many` with only the defaults and the fastest peer"
    )
    options = parser.parse_args()
    rows = [name for name, work in WORKS.items() if work.on_gpu == has_gpu]
    rows = options.rows or rows + ([] if options.loop_only else [*SPECIAL_ROWS])
    print(
        torch.cuda.get_device_name() if has_gpu else f"{os.cpu_count()} cores", f"torch {torch.__version__}"
    )

    with tempfile.TemporaryDirectory(prefix="raytrain-benchmark-") as folder, ExitStack() as processes:
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", f"{folder}/compiled")
        works = {row: work_of(row, has_gpu) for row in rows}
        batches = {row: Path(folder, f"{row}.npy") for row in rows}
        service = None
        if options.loop_only:
            for row in rows:
                write_random_batches(works[row], batches[row])
        else:
            from benchmarks.speed.service import Home, Service

            service = Service(Home(Path(folder, "home")))
            if has_gpu:  # there an idle service takes nothing from the peer
                processes.enter_context(service.running())
            with service.running():
                for row in rows:
                    service.write_batches(works[row], batches[row])
        loops = {row: loops_of(works[row], batches[row], processes) for row in rows if row in WORKS}
        warm_up(list(loops.values()))
        many = partial(compare_many, count=options.runs, all_sides=not options.brief)
        special = {"start": compare_starts, "many": many, "commands": time_commands}
        for row, work in works.items():
            print(f"{row}, in {'bf16' if work.bf16 else 'fp32'}:", flush=True)
            if row in special:
                special[row](work, batches[row], service, options.rounds)
            else:
                compare_loops(work, loops[row], service, options.rounds)


if __name__ == "__main__":
    main()
