"""The memory that a worker on the CPU is granted, against its peak: python -m benchmarks.host_memory."""

import threading
import time
from contextlib import suppress

import psutil

from benchmarks.load.site import MB, Site, running_site
from raytrain.store import Store
from raytrain.utils.memory import private_bytes

_COMMON = ("train={steps: 3, compile: false}", "data.validation_bytes=5000")
CASES = {
    "tiny": ("train.steps=900", "train.seq_len=32", "train.batch_size=4"),
    "nano": ("model={preset: nano, vocab: 4096}",),
    "nano, plain loss": ("model={preset: nano, vocab: 16000}", "train.fused_loss=false"),
    "micro": ("model={preset: micro, vocab: 8192}", "train.batch_size=8", "train.precision=fp32"),
    "small, short": ("model={preset: small, vocab: 32000}", "train.batch_size=2", "train.seq_len=128"),
    "small, Muon": (
        "model={preset: small, vocab: 32000}",
        "train.batch_size=2",
        "train.seq_len=128",
        "optimizer.name=muon",
    ),
}


def peak_and_grant(site: Site, changes: tuple[str, ...]) -> tuple[int, int]:
    run_id = site.admin.submit(site.spec, [*_COMMON, *changes, "resources.cpus=2"]).id
    peak = 0
    pid = next(run for run in site.admin.watch(run_id) if run.workers).workers[0].pid
    waiting = threading.Thread(target=site.admin.wait, args=[run_id])
    waiting.start()
    with suppress(psutil.NoSuchProcess):
        while waiting.is_alive():
            peak = max(peak, private_bytes(psutil.Process(pid)))
            time.sleep(0.005)
    assert (run := site.admin.wait(run_id)).state == "succeeded", run.reason
    return peak, Store(site.home.store_file).runs.demand(run_id).memory_bytes


def main() -> None:
    with running_site(cpus=2) as site:
        site.admin.change_settings(warm_seconds=0)  # each run gets a new process
        for name, changes in CASES.items():
            peak, grant = peak_and_grant(site, changes)
            print(
                f"{name:18} peak {peak // MB:6,} MB  granted {grant // MB:6,} MB  {peak / grant:.2f}",
                flush=True,
            )
        time.sleep(5)  # the last worker leaves
        print(f"the service, in MB: {dict(site.megabytes())}")


if __name__ == "__main__":
    main()
