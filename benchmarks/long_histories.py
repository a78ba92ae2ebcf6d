"""A long log's memory beside a short one's, and a long curve's time beside that of all its records."""

import argparse
import json
import os
import random
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from playwright.sync_api import sync_playwright

from raytrain import Client
from raytrain.home import Home
from raytrain.metrics import OF_A_RUN
from raytrain.server.serving import serve_in_background
from raytrain.store import Store
from raytrain.types.status import ClusterView, MachineType

MB = 10**6
# Playwright's own waits look only twice a second.
UNTIL_DRAWN = """async () => {
    while (!document.querySelector(".plot canvas")) await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
}"""


def loss_at(step: int) -> float:
    return 2 + 5 * step**-0.3 + random.gauss(0, 0.03)


def write_log(path: Path, size: int) -> int:
    """As Trainer writes it, with a bar and a dict at every step."""
    with path.open("w") as file:
        for step in range(1, size // 180):
            values = {"loss": round(loss_at(step), 4), "grad_norm": random.random(), "learning_rate": 1e-4}
            file.write(f"\r 42%|████▏     | {step}/99999999 [1:02:03<9:08:07,  1.50it/s]\r{' ' * 30}\r")
            file.write(f"{values | {'epoch': round(step / 1e6, 2)}}\n")
    return step


def compare_logs(folder: Path, sizes: list[int]) -> None:
    peaks = []
    for size in sizes:
        steps = write_log(folder / "train.log", size * MB)
        began = time.monotonic()
        command = [sys.executable, "-m", "raytrain_cli", "doctor", folder / "train.log", "--json"]
        doctor = subprocess.Popen(command, stdout=subprocess.PIPE)
        assert json.load(doctor.stdout)["train_records"] == steps
        peaks.append(os.wait4(doctor.pid, 0)[2].ru_maxrss * 1024)
        written = (folder / "train.log").stat().st_size
        seconds = time.monotonic() - began
        print(f"a log of {written / MB:,.0f} MB: {seconds:.0f} s, {peaks[-1] / MB:.0f} MB", end="")
        print(f", {peaks[-1] / peaks[0]:.2f}x the first's memory", flush=True)


def timed(work) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def compare_curves(home: Home, points: int) -> None:
    home.create()
    store = Store(home.store_file)
    listener = socket.create_server(("127.0.0.1", 0))
    store.cluster.set_view(ClusterView(machine_types=[MachineType(1, 0, None, None, 1)]))
    serve_in_background(home, listener)
    client = Client(f"http://127.0.0.1:{listener.getsockname()[1]}", home.token)
    run = client.submit({"data": {"sources": [{"builtin": "python-stdlib"}]}, "train": {"steps": points}}).id
    others = {metric.name: 1.234 for metric in OF_A_RUN if metric.origin != "validation"}
    for start in range(1, points, 10_000):
        steps = range(start, min(points + 1, start + 10_000))
        records = [others | {"step": step, "loss": loss_at(step)} for step in steps]
        for record in records[199::200]:
            record["val_loss"] = record["loss"]
        store.curves.add(run, records)
    assert client.diagnosis(run).train_records == points

    with sync_playwright() as playwright:
        options = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options)
        drawn = []
        for _ in range(5):
            page = browser.new_page()
            url = f"{client.sign_in_url()}&run={run}"
            drawn.append(timed(lambda: (page.goto(url), page.evaluate(UNTIL_DRAWN))))  # noqa: B023
            page.close()
    thinned = median(timed(lambda: client.insight(run)) for _ in range(5))
    whole = timed(lambda: client.metrics(run))
    print(f"a curve of {points:,} points: on the page in {median(drawn):.2f} s (at most {max(drawn):.2f} s)")
    print(f"  for `watch` in {thinned:.2f} s, {whole / thinned:.0f}x sooner than all of its records")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, nargs="*", default=[10, 1000])
    parser.add_argument("--points", type=int, default=1_000_000)
    options = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory(prefix="raytrain-benchmark-") as folder:
        compare_logs(Path(folder), options.megabytes)
        compare_curves(Home(Path(folder, "home")), options.points)


if __name__ == "__main__":
    main()
