"""Many members fill the queue and then watch it, at a tenth of the size and at the whole."""

import os
import random
import shutil
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from statistics import median, quantiles

from playwright.sync_api import sync_playwright

from benchmarks.load.site import Site, running_site
from benchmarks.long_histories import loss_at, timed
from raytrain import Client
from raytrain.metrics import OF_A_RUN
from raytrain.spec import load_spec
from raytrain.store import Store

ROWS_OF_A_CURVE = 10_000
REFRESH_SECONDS, PAGE_LIMIT = 1.5, 100  # as the page asks
SUBMIT_SHARE = 0.02  # of a member's refreshes, which makes a submit every 75 s
SAMPLES = 15
UNTIL_LISTED = """async () => {
    while (document.querySelectorAll("tbody tr").length < 50) await new Promise(requestAnimationFrame);
    await new Promise(requestAnimationFrame);
}"""


class Crowd:
    def __init__(self, site: Site, size: int) -> None:
        self._site = site
        self._spec = load_spec(site.spec)
        tokens = [site.admin.add_user(f"member-{n}").tokens[0].value for n in range(size)]
        self._members = [Client(site.admin.url, token) for token in tokens]
        self.accepted: list[str] = []

    def _submit(self, member: Client) -> None:
        self.accepted.append(member.submit(self._spec).id)

    def submit(self, runs: int) -> None:
        with ThreadPoolExecutor(len(self._members)) as threads:
            list(threads.map(self._submit, (self._members[n % len(self._members)] for n in range(runs))))

    def wait_until_all_are_queued(self) -> None:
        while self._site.admin.runs(["preparing"], limit=1):
            time.sleep(0.5)

    @contextmanager
    def watching(self, curves: list[str]) -> Iterator[dict[str, list[float]]]:
        """Each has a page open: one in ten a long curve's, and the others the queue's."""
        seconds = {"status": [], "curve": [], "submit": []}
        over = threading.Event()

        def watch(number: int, member: Client) -> None:
            rng = random.Random(number)
            kind = "status" if number % 10 else "curve"
            looks = {
                "status": partial(member.status, PAGE_LIMIT),
                "curve": partial(member.insight, rng.choice(curves)),
            }
            time.sleep(rng.uniform(0, REFRESH_SECONDS))
            while not over.wait(REFRESH_SECONDS):
                seconds[kind].append(timed(looks[kind]))
                if rng.random() < SUBMIT_SHARE:
                    seconds["submit"].append(timed(partial(self._submit, member)))

        with ThreadPoolExecutor(len(self._members)) as threads:
            watchers = threads.map(watch, range(len(self._members)), self._members)
            try:
                time.sleep(3 * REFRESH_SECONDS)
                yield seconds
            finally:
                over.set()
            list(watchers)


def _write_curves(site: Site, rows: int) -> list[str]:
    """Straight into the store, for runs that are over: training them would take hours."""
    store = Store(site.home.store_file)
    runs = []
    others = {metric.name: 1.234 for metric in OF_A_RUN if metric.origin != "validation"}
    for _ in range(rows // ROWS_OF_A_CURVE):
        runs.append(site.admin.cancel(site.admin.submit(site.spec).id).id)
        steps = range(1, ROWS_OF_A_CURVE + 1)
        store.curves.add(runs[-1], [others | {"step": step, "loss": loss_at(step)} for step in steps])
    return runs


def _samples(work: Callable[[], object]) -> list[float]:
    return [timed(work) for _ in range(SAMPLES) if not time.sleep(1)]


def _time_the_command(site: Site) -> list[float]:
    env = os.environ | {"RAYTRAIN_HOME": str(site.home.root)}
    command = [sys.executable, "-m", "raytrain_cli", "status"]
    return _samples(partial(subprocess.run, command, env=env, check=True, capture_output=True))


def _time_the_page(site: Site) -> list[float]:
    """A reload in a browser that is signed in and has the page's files, until the queue is drawn."""
    with sync_playwright() as playwright:
        options = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=options).new_page()
        page.goto(site.admin.sign_in_url())
        page.evaluate(UNTIL_LISTED)
        return _samples(lambda: (page.reload(wait_until="commit"), page.evaluate(UNTIL_LISTED)))


def _measure(runs: int, rows: int, members: int) -> dict[str, float]:
    with running_site(cpus=1) as site:
        holder = site.admin.submit(site.spec, ["train.steps=1B", "train.log_every=100", "priority=high"]).id
        next(run for run in site.admin.watch(holder) if run.step)
        curves = _write_curves(site, rows)
        crowd = Crowd(site, members)
        figures = {"ms, raytrain status, no load": 1000 * median(_time_the_command(site))}
        figures["s to submit all"] = timed(partial(crowd.submit, runs))
        figures["s until all are queued"] = figures["s to submit all"] + timed(
            crowd.wait_until_all_are_queued
        )
        with crowd.watching(curves) as seconds:
            seconds["raytrain status"] = _time_the_command(site)
            seconds["page"] = _time_the_page(site)
        for name, each in seconds.items():
            figures |= {f"ms, {name}, median": 1000 * median(each)}
            figures |= {f"ms, {name}, 95%": 1000 * quantiles(each, n=20, method="inclusive")[-1]}
        figures["MB of the service"] = site.megabytes().total()
        crowd.wait_until_all_are_queued()
        queued = sorted(run.id for run in site.admin.runs(["queued"]))
        assert queued == sorted(crowd.accepted) and len(queued) >= runs, "a submit was lost, or made twice"
        return figures | {"submits accepted and queued": len(queued)}


def queue(runs: int = 10_000, rows: int = 1_000_000, members: int = 50) -> None:
    """One run trains and the others wait, while every member has a page open."""
    tenth = _measure(runs // 10, rows // 10, members)
    whole = _measure(runs, rows, members)
    print(f"{'':<32}{'a tenth':>10}{'all':>10}{'ratio':>8}")
    for name, value in whole.items():
        print(f"{name:<32}{tenth[name]:>10,.0f}{value:>10,.0f}{value / tenth[name]:>8.1f}")
