"""The peer for many runs: one Ray Train job for each, with Hugging Face's Trainer inside."""

import os
import secrets
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import msgspec

from benchmarks.speed.works import Work
from raytrain.home import Home
from raytrain.runtime.service import environment
from raytrain.runtime.service.processes import kill_marked

Order = tuple[Work, str, int, dict[str, float], bool]  # batches, runs, what each reserves, and compile


def time_jobs(home: Home, order: Order) -> tuple[float, float]:
    """Seconds to the first step of any, and to the end of all. The cluster is up before they start."""
    mark = secrets.token_hex(16)
    command = [sys.executable, "-m", __name__, msgspec.json.encode(order), mark]
    try:
        done = subprocess.run(command, env=environment.for_embedded_ray(home, mark), capture_output=True)
    finally:
        kill_marked(mark)
        shutil.rmtree(environment.ray_folder(mark))
    assert done.returncode == 0, done.stderr.decode()[-3000:]
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=tuple[float, float])


def _main(order: Order, mark: str) -> None:
    import ray.train.torch

    work, batches, count, resources, compiled = order
    folder = environment.ray_folder(mark)

    def in_the_worker(config: dict[str, Any]) -> None:
        from benchmarks.speed.loops import trainer

        logged_at: dict[int, float] = {}
        trainer(work, Path(batches), compiled, logged_at)
        (folder / f"first-step-{config['number']}").write_text(str(logged_at[1]))

    def job(number: int) -> None:
        ray.train.torch.TorchTrainer(
            in_the_worker,
            train_loop_config={"number": number},
            scaling_config=ray.train.ScalingConfig(
                num_workers=1, use_gpu=work.on_gpu, resources_per_worker=resources
            ),
            run_config=ray.train.RunConfig(name=f"job-{number}", storage_path=tempfile.mkdtemp(dir=folder)),
        ).fit()

    os.environ["PYTHONPATH"] = str(Path(__file__).parents[2])
    ray.init("local", include_dashboard=False, log_to_driver=False, _temp_dir=str(folder))
    began = time.time()
    with ThreadPoolExecutor(min(count, _at_once(resources))) as threads:
        list(threads.map(job, range(count)))
    first = min(float(file.read_text()) for file in folder.glob("first-step-*"))
    print([first - began, time.time() - began])


def _at_once(resources: dict[str, float]) -> int:
    """On one GPU, or on all cores."""
    return round(1 / resources["GPU"] if "GPU" in resources else (os.cpu_count() or 1) / resources["CPU"])


if __name__ == "__main__":
    _main(msgspec.json.decode(sys.argv[1], type=Order), sys.argv[2])
