"""The memory that waiting commands take: python -m benchmarks.waiting_commands [COUNT]."""

import os
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

from benchmarks.load.site import MB, running_site

MARK = "RAYTRAIN_BENCHMARK"  # in the environment of every process that a submit leaves behind
SETTLE_SECONDS = 10
STARTS = 20


def keepers(mark: str) -> list[psutil.Process]:
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get(MARK) == mark:
                found.append(process)
    return found


def page_table_bytes(process: psutil.Process) -> int:
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return next(1024 * int(line.split()[1]) for line in lines if line.startswith("VmPTE:"))


def main(count: int) -> None:
    with tempfile.TemporaryDirectory() as state, running_site(cpus=1) as site:
        os.environ.update({MARK: state, "XDG_STATE_HOME": state})
        client = site.admin
        blocker = client.run(["sleep", "3600"]).id
        runs = [client.run(["true"]).id for _ in range(count)]
        time.sleep(SETTLE_SECONDS)
        assert len(client.runs(["queued"])) == count
        processes = keepers(state)
        pss = sum(process.memory_full_info().pss for process in processes)
        print(f"{count:,} commands wait, and one runs: {len(processes):,} processes, PSS {pss / MB:.0f} MB")
        print(f"their page tables: {sum(map(page_table_bytes, processes)) / MB:.0f} MB")
        print(f"the service, in MB: {dict(site.megabytes())}", flush=True)

        began = time.monotonic()
        client.cancel(blocker)
        for run in runs[:STARTS]:
            assert client.wait(run).state == "succeeded"
        print(f"from one command's end to the next one's: {(time.monotonic() - began) / STARTS:.2f} s")
        for run in reversed(runs):
            client.cancel(run)
        time.sleep(SETTLE_SECONDS)
        print(f"processes left once the rest are cancelled: {len(keepers(state))}")


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 1000)
