"""A keeper's life: it waits for a grant, runs the command once in it, and stays until that is recorded."""

import os
import signal
import time
from collections.abc import Callable
from itertools import count

from msgspec.structs import replace

from raytrain.handover import Handover
from raytrain.keeper.channels import DISMISSED, Channel
from raytrain.keeper.output import Output
from raytrain.keeper.subreaper import Program, Subreaper, adopt_orphans, cause_of_signal
from raytrain.keeper.usage import UsageMeter
from raytrain.types.commands import Exit, Grant, Keeper, KeeperOrders, StatusReport
from raytrain.utils import formatting as fmt
from raytrain.utils.backoff import pauses

PATIENCE_SECONDS = 30 * 86400  # for a service that is away
REPORT_SECONDS = 0.25
NOTICE_SECONDS = 300.0  # before a lease is ended, or half of its time if that is less
THREAD_COUNTS = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


def environment_for(handover: Handover, grant: Grant) -> dict[str, str]:
    """Python's output is unbuffered, or a script's lines would come hours after their steps."""
    return {
        "PYTHONUNBUFFERED": "1",
        **handover.environment,
        **dict.fromkeys(THREAD_COUNTS, str(max(1, grant.cpus))),
        "CUDA_VISIBLE_DEVICES": ",".join(grant.devices),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # in which the scheduler numbers them
        "RAYTRAIN_RUN": handover.run,
        "RAYTRAIN_ATTEMPT": str(grant.attempt),
    }


class CommandAgent:
    """With `tell` it keeps a lease: the command has this terminal, and warnings go there."""

    def __init__(
        self, keeper: Keeper, handover: Handover, line: Channel, tell: Callable[[str], None] | None = None
    ) -> None:
        self._keeper, self._handover, self._line, self._tell = keeper, handover, line, tell
        self._numbers, self._told = count(1), ""
        self._unsent: StatusReport | None = None
        self._output: Output | None = None

    def serve(self, wait: Callable[[], bool] = lambda: True) -> bool:
        """Says whether the command succeeded. `wait` comes before each attempt, and may give up."""
        done = 0
        while wait():
            orders = self.next_grant()
            if not orders.grant or orders.grant.attempt <= done:
                break
            done = orders.grant.attempt
            ending = self.run(orders)
            orders = self.deliver(done, ending) or DISMISSED
            if ending.code == 0 and not ending.ended_by:
                return True
            if orders.is_over:
                break
        return False

    def next_grant(self) -> KeeperOrders:
        """Without one if the run is over."""
        while not ((orders := self._ask_patiently(StatusReport(self._keeper))).grant or orders.is_over):
            time.sleep(0.01)
        return orders

    def _ask_patiently(self, news: StatusReport) -> KeeperOrders:
        deadline = time.monotonic() + PATIENCE_SECONDS
        for pause in pauses(0.2):
            if (orders := self._line.ask(news)) is not None or time.monotonic() > deadline:
                break
            time.sleep(pause)
        return orders or DISMISSED

    def run(self, orders: KeeperOrders) -> Exit:
        grant, self._numbers, self._output = orders.grant, count(1), None
        assert grant
        if orders.must_end:
            return Exit(time.time(), None, "service")
        shepherd = self._start(grant)
        usage, ending = UsageMeter(grant, shepherd), None
        for pause in pauses(0.05):
            usage.read()
            self._unsent = self._unsent or self._news(
                grant.attempt, usage, self._warning(grant, shepherd, usage)
            )
            if ending := ending or shepherd.wait(0):
                break
            if (answer := self._line.ask(self._unsent)) is not None:
                self._unsent, grant = None, answer.grant or grant
                shepherd.set_limit(grant.seconds)
                if answer.must_end:
                    shepherd.end("service")
            is_behind = answer is not None and self._output and self._output.has_more
            ending = shepherd.wait(
                0.05 if is_behind else min(pause, REPORT_SECONDS * (1 if self._output else 2))
            )
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.SIG_DFL)
        assert ending
        if self._output:
            self._output.close()
            if ending.code and not ending.ended_by:
                ending = replace(ending, cause=ending.cause or self._output.failure())
        return ending

    def _start(self, grant: Grant) -> Subreaper:
        handover, (ours, theirs) = self._handover, (None, None) if self._tell else os.pipe()
        program = Program(handover.command, handover.folder, environment_for(handover, grant), theirs)
        adopt_orphans()
        shepherd = Subreaper(program, grant.seconds, grant.grace_seconds)
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, lambda number, _: shepherd.end("signal", cause_of_signal(number)))
        if ours is not None and theirs is not None:
            os.close(theirs)
            self._output = Output(ours, f"it runs in {handover.folder}" if handover.mailbox else None)
        os.environ["CUDA_VISIBLE_DEVICES"] = program.environment["CUDA_VISIBLE_DEVICES"]
        return shepherd

    def _warning(self, grant: Grant, shepherd: Subreaper, usage: UsageMeter) -> str | None:
        warning, idle, run = usage.excess, time.monotonic() - usage.busy_at, self._handover.run
        notice = min(NOTICE_SECONDS, grant.idle_seconds / 2)
        if 0 < grant.idle_seconds < idle:
            so_far, soon = fmt.duration(grant.idle_seconds), fmt.duration(notice)
            warning = f"its GPU has been idle for {so_far}, so it ends in {soon} unless that is used"
            if idle > grant.idle_seconds + notice:
                shepherd.end("idleness", f"its GPU was idle for {fmt.duration(idle)}")
        if self._tell and shepherd.seconds_left < (notice := min(NOTICE_SECONDS, grant.seconds / 2)):
            warning = f"its time is up in under {fmt.duration(notice)}: `raytrain extend {run} 1h` adds to it"
        if self._tell and warning and warning != self._told:
            self._tell(f"lease {run}: {warning}")
        self._told = warning or ""
        return warning

    def _news(self, attempt: int, usage: UsageMeter | None, warning: str | None = None) -> StatusReport:
        """Without `usage` the command has ended."""
        news = StatusReport(self._keeper, attempt, next(self._numbers), warning=warning)
        if usage:
            news = replace(news, use=usage.use, readings=usage.readings)
        if not self._output:
            return news
        lines, records = self._output.take(is_over=not usage)
        (step, total, seconds), notes = self._output.state()
        warning = "; ".join(filter(None, [warning, *notes])) or None
        return replace(
            news,
            lines=lines,
            records=records,
            step=step,
            total_steps=total,
            step_seconds=seconds,
            warning=warning,
        )

    def deliver(self, attempt: int, ending: Exit, *, patiently: bool = True) -> KeeperOrders | None:
        """None if the service is away, and is not waited for."""
        while True:
            if not self._unsent:
                news = self._news(attempt, None)
                self._unsent = news if self._output and self._output.has_more else replace(news, exit=ending)
            news = self._unsent
            if (orders := (self._ask_patiently if patiently else self._line.ask)(news)) is None:
                return None
            self._unsent = None
            if news.exit or orders.is_over:
                return orders
