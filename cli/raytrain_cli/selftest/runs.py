"""The checks that train, through a real service."""

import re
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil

from raytrain import Client
from raytrain.control.fitting.sizes import LEAST_STEPS, MEASURING_SECONDS
from raytrain.errors import RaytrainError
from raytrain.home import Home
from raytrain.runtime.service import launcher
from raytrain.spec.cost import CUDA_CONTEXT_BYTES
from raytrain.types.lifecycle import State
from raytrain.types.runs import Outcome, RunDetail
from raytrain.types.status import Settings
from raytrain.utils import formatting as fmt
from raytrain_cli.selftest.machine import NO_GPU
from raytrain_cli.selftest.report import Skipped, require

WAIT_SECONDS = 300
TINY = (
    "model={layers: 2, hidden: 32, heads: 2, ffn: 64}",
    "train={steps: 20, seq_len: 32, batch_size: 4, compile: false, log_every: 1}",
    "resources.cpus=1",
)
# Its step takes even a large card long enough that a second one is worth trying.
ELASTIC = (
    "model.preset=small",
    "train={steps: 1M, seq_len: 512, batch_size: 64, compile: false, log_every: 1}",
    "optimizer.shard=true",
    "resources.gpu=1",
)
FAULTS = "from raytrain.training.selftest import asserting_loss, greedy_loss\n"


class RunChecks:
    def __init__(self, folder: Path, gpus: list[int]) -> None:
        self._home = Home(folder / "home")
        self._faults = folder / "code" / "faults.py"
        self._gpus = gpus
        self._spec = {
            "model": {"preset": "nano", "vocab": 4096},
            "data": {"sources": [{"builtin": "python-stdlib"}], "tokenizer": "bytes"},
            "train": {"steps": 1000},
        }
        self._client: Client | None = None

    @property
    def client(self) -> Client:
        if not self._client:
            raise Skipped("the service did not start")
        return self._client

    def start(self) -> str:
        self._faults.parent.mkdir()
        self._faults.write_text(FAULTS)
        service, _ = launcher.start(self._home, launcher.Options(gpus=None if self._gpus else 0))
        self._client = Client(service.url, self._home.token)
        self.client.change_settings(devices=self._gpus)
        run = self._finish(self._submit(*TINY))
        niceness = psutil.Process(run.workers[0].pid).nice() - psutil.Process().nice()
        require(niceness <= 0, f"its trainers run at a niceness of {niceness}")
        return f"a run trained on {run.workers[0].device}"

    def cancel_all(self) -> None:
        with suppress(Skipped, RaytrainError):  # the next check tells of a service that is gone
            for run in self.client.runs([State.PREPARING, State.QUEUED, State.RUNNING]):
                self.client.cancel(run.id)

    def stop(self) -> None:
        launcher.stop(self._home)

    def _submit(self, *changes: str) -> str:
        return self.client.submit(self._spec, changes).id

    def _until(self, run_id: str, is_met: Callable[[RunDetail], object]) -> RunDetail:
        deadline = time.monotonic() + WAIT_SECONDS
        while not is_met(run := self.client.show(run_id)):
            state = f"{run.state} at step {run.step:,}" + (f": {run.reason}" if run.reason else "")
            require(not run.state.is_final, f"a run is {state}")
            require(time.monotonic() < deadline, f"after {WAIT_SECONDS} s a run is still {state}")
            time.sleep(0.2)
        return run

    def _finish(self, run_id: str) -> RunDetail:
        return self._until(run_id, lambda run: run.state == "succeeded")

    def _losses(self, run_id: str) -> list[float]:
        return [record["loss"] or float("nan") for record in self.client.metrics(run_id)]

    def _need_gpus(self, count: int) -> None:
        if len(self._gpus) < count:
            raise Skipped(NO_GPU if count == 1 else f"it needs {count} GPUs")

    def memory(self) -> str:
        changes = ["train.steps=5", "train.eval_batches=2"]
        changes += ["model.preset=mini", "resources.gpu=1"] if self._gpus else []
        run = self._finish(self._submit(*changes))
        estimate = self.client.outlook(run.spec).worker_bytes - (CUDA_CONTEXT_BYTES if self._gpus else 0)
        found = f"a run held {fmt.size(run.peak_bytes)} of its {'GPU' if self._gpus else 'host'}"
        require(run.attempts == 1, f"a run did not fit as it was estimated: {run.history[0].detail}")
        require(
            0 < (run.peak_bytes or 0) <= 1.1 * estimate, f"{found}, and {fmt.size(estimate)} was estimated"
        )
        return f"{found}, {(run.peak_bytes or 0) / estimate:.0%} of the estimate"

    def ladder(self) -> str:
        self.client.change_settings(proof="always")
        try:
            small = () if self._gpus else ("train.batch_size=2",)  # or a busy CPU takes minutes
            run_id = self._submit("train.steps=1M", "schedule.warmup=20", *small)
            run = self._until(run_id, lambda run: run.step >= (200 if self._gpus else 40))
        finally:
            self.client.change_settings(proof="gpu")
        failed = [str(path) for path in run.fast_paths if path.failed]
        require(not failed, "\n".join(failed))
        first, *_, last = self._losses(run_id)
        require(last < first - 0.5, f"the loss went from {first:.3f} to {last:.3f}")
        speed = (
            f"nano trains at {run.tokens_per_second or 0:,.0f} tokens/s in {run.spec['train']['precision']}"
        )
        return "\n".join([speed, *map(str, run.fast_paths)])

    def out_of_memory(self) -> str:
        greedy = f"loss.factory={self._faults}:greedy_loss", "loss.options={most_tokens: 64}"
        run = self._finish(self._submit(*TINY, *greedy, f"resources.gpu={min(1, len(self._gpus))}"))
        outcomes = [attempt.outcome for attempt in run.history]
        require(
            outcomes == [Outcome.OUT_OF_MEMORY, Outcome.FINISHED],
            f"its attempts: {', '.join(map(str, outcomes))}",
        )
        return str(run.history[0].detail)

    def kill_and_resume(self) -> str:
        changes = (
            *TINY,
            "train.steps=1M",
            "train.deterministic=true",
            "checkpoint.every=50",
            "model.dropout=0.1",
        )
        victim = self._submit(*changes)
        run = self._until(victim, lambda run: run.step > 120)
        psutil.Process(run.workers[0].pid).kill()
        run = self._until(victim, lambda now: now.history[-1].first_step and now.step > run.step + 200)
        self.client.cancel(victim)
        calm = self._submit(*changes)
        self.client.cancel(self._until(calm, lambda now: now.step > run.step).id)
        pairs = list(zip(self._losses(victim), self._losses(calm), strict=False))
        require(len(pairs) > (resumed := run.history[-1].first_step or 0), "the resumed run logged nothing")
        parting = next((step for step, (one, other) in enumerate(pairs, start=1) if one != other), None)
        require(
            not parting, f"it resumed after step {resumed:,}, and its curve is another from step {parting}"
        )
        return f"it resumed after step {resumed:,}, and {len(pairs):,} losses are those of a run left alone"

    def device_assert(self) -> str:
        self._need_gpus(1)
        broken = self._submit(*TINY, f"loss.factory={self._faults}:asserting_loss")
        run = self._until(broken, lambda run: run.state.is_final)
        require(
            (run.state, run.attempts) == ("failed", 1), f"it is {run.state} after {run.attempts} attempts"
        )
        require(self._finish(self._submit(*TINY)).attempts == 1, "the next run needed another attempt")
        return "it failed its run at once, and the next run was clean"

    def packed(self, count: int) -> str:
        self._need_gpus(1)
        self.client.change_settings(devices=self._gpus[:1])
        try:
            began = time.monotonic()
            submitted = [self._submit(f"train.seed={seed}", "train.compile=false") for seed in range(count)]
            runs = [self._finish(each) for each in submitted]
            seconds = time.monotonic() - began
        finally:
            self.client.change_settings(devices=self._gpus)
        sound = (Outcome.FINISHED, Outcome.YIELDED)
        troubles = [str(each.detail) for run in runs for each in run.history if each.outcome not in sound]
        require(not troubles, "\n".join(dict.fromkeys(troubles)))
        processes = fmt.plural(len({run.workers[0].pid for run in runs}), "worker")
        return f"{seconds:,.0f} s on {processes}: {sum(run.tokens for run in runs) / seconds:,.0f} tokens/s"

    def two_cards(self) -> str:
        self._need_gpus(2)
        return self._two_workers("resources.gpu=1")

    def two_cores(self) -> str:
        cores = sum(each.capacity for each in self.client.status().workers if each.device == "cpu")
        if cores < 2:
            raise Skipped("it needs 2 cores")
        return self._two_workers("resources.gpu=0")

    def _two_workers(self, place: str) -> str:
        changes = (*TINY, place, "train.precision=fp32", "train.deterministic=true")
        alone = self._losses(self._finish(self._submit(*changes)).id)
        both = self._losses(
            self._finish(self._submit(*changes, "resources.workers=2", "optimizer.shard=true")).id
        )
        gaps = [abs(one - other) for one, other in zip(alone, both, strict=True)]
        require(all(gap < 1e-2 for gap in gaps), f"their loss is up to {max(gaps):.3f} from one worker's")
        return f"with a sharded optimizer, their loss is within {max(gaps):.1e} of one worker's"

    def resize(self) -> str:
        self._need_gpus(2)
        self.client.change_settings(devices=self._gpus[:2], min_run_seconds=0)
        try:
            return self._give_and_take_back()
        finally:
            self.client.change_settings(devices=self._gpus, min_run_seconds=Settings.min_run_seconds)

    def _give_and_take_back(self) -> str:
        run_id = self._submit(*ELASTIC, "resources.workers=auto")
        self._until(run_id, lambda run: run.attempts > 1 or _failed_growth(run))
        grown = self._until(run_id, lambda run: run.attempts > 2 or _failed_growth(run) or _has_settled(run))
        require(not _failed_growth(grown), str(_failed_growth(grown)))
        if grown.attempts > 2:  # The scheduler was right to give the second card up.
            story = "it took a second card, and left it because it was no faster"
        else:
            self._finish(self._submit(*TINY, "resources.gpu=1"))
            self._until(run_id, lambda run: run.attempts > 3 and _has_settled(run))
            story = "it took a second card, gave it to a newcomer, and took it back"
        run = self._until(run_id, _has_settled)
        self.client.cancel(run_id)
        troubles = [str(each.detail) for each in run.history if each.outcome not in (None, Outcome.YIELDED)]
        require(not troubles, "\n".join(troubles))
        steps = [record["step"] for record in self.client.metrics(run_id)]
        require(steps == list(range(1, len(steps) + 1)), "its curve lacks a step")
        return f"{story}. Its longest pause was {max(pauses_of(self.client, run)):.1f} s"


def _failed_growth(run: RunDetail) -> str | None:
    return next((event.message for event in run.events if "gang of" in event.message), None)


def _has_settled(run: RunDetail) -> bool:
    """Its newest attempt has taken enough steps for its speed to have been judged."""
    last = run.history[-1]
    is_judged = last.first_step is not None and run.step > last.first_step + 2 * LEAST_STEPS
    return is_judged and time.time() > last.started_at + 3 * MEASURING_SECONDS


def pauses_of(client: Client, run: RunDetail) -> list[float]:
    """From each attempt's last step to the next one's first, for a run that logs every step."""
    logged_at = {}
    for line in client.logs(run.id):
        step = re.match(r"step ([0-9,]+)", line.text)
        if step:
            logged_at[int(step[1].replace(",", ""))] = line.at
    resumed_at = [attempt.first_step for attempt in run.history if attempt.first_step]
    return [logged_at[step + 1] - logged_at[step] for step in resumed_at if step + 1 in logged_at]


CHECKS: dict[str, Callable[[RunChecks], str]] = {
    "memory estimate": RunChecks.memory,
    "ladder": RunChecks.ladder,
    "out of memory": RunChecks.out_of_memory,
    "kill and resume": RunChecks.kill_and_resume,
    "device assert": RunChecks.device_assert,
    **{f"{count} packed": partial(RunChecks.packed, count=count) for count in (1, 4, 16)},
    "two workers under gloo": RunChecks.two_cores,
    "two cards under NCCL": RunChecks.two_cards,
    "resize": RunChecks.resize,
}
