"""A keeper's life: it waits for a grant, runs the command once, and stays until the exit is recorded."""

import os
import signal
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from itertools import count
from pathlib import Path

from msgspec.structs import replace

from raytrain.client.folders.code_record import record_code
from raytrain.handover import Handover
from raytrain.keeper.channels import DISMISSED, Channel
from raytrain.keeper.libraries import libraries_of
from raytrain.keeper.output import OutputReader
from raytrain.keeper.process_tree import adopt_orphans
from raytrain.keeper.subreaper import ENDING_SIGNALS, Program, Subreaper, cause_of_signal
from raytrain.keeper.usage import UsageMeter
from raytrain.types.commands import CodeRecord, Exit, Grant, Keeper, KeeperOrders, StatusReport
from raytrain.utils import formatting as fmt
from raytrain.utils.backoff import pauses
from raytrain.utils.threads import in_thread

SERVICE_TIMEOUT_SECONDS = 30 * 86400  # A keeper waits this long for a service that is down.
REPORT_SECONDS = 0.25
NOTICE_SECONDS = 300.0  # A lease is warned this long before a limit, or half of the limit if that is less.
THREAD_COUNT_VARIABLES = (
    "OMP_NUM_THREADS",
    "MKL_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "NUMEXPR_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


def environment_for(handover: Handover, grant: Grant) -> dict[str, str]:
    return {
        "PYTHONUNBUFFERED": "1",  # With a buffer, a script's lines would come hours after their steps.
        **handover.environment,
        **dict.fromkeys(THREAD_COUNT_VARIABLES, str(max(1, grant.cpus))),
        "CUDA_VISIBLE_DEVICES": ",".join(grant.devices),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",  # The scheduler numbers the GPUs in this order.
        "RAYTRAIN_RUN": handover.run,
        "RAYTRAIN_ATTEMPT": str(grant.attempt),
    }


class CommandAgent:
    """Runs a command whenever the service grants it an attempt, and sends status reports.

    With `warn_terminal` it runs a lease: the command has this terminal, and its output is not captured.
    """

    def __init__(
        self,
        keeper: Keeper,
        handover: Handover,
        channel: Channel,
        warn_terminal: Callable[[str], None] | None = None,
    ) -> None:
        self._keeper = keeper
        self._handover = handover
        self._channel = channel
        self._warn_terminal = warn_terminal
        self._last_warning: str | None = None
        self._report_numbers = count(1)
        # A report is sent again, under the same number, until the service has answered it.
        self._unsent_report: StatusReport | None = None
        self._output: OutputReader | None = None
        # Threads find these while the command starts. Each is None again once it is in a report.
        self._code: Future[CodeRecord] | None = None
        self._libraries: Future[dict[str, str]] | None = None
        self._has_ended = threading.Event()

    def serve(self, wait_for_turn: Callable[[], bool] = lambda: True) -> bool:
        """Runs attempts until the run is over, and returns whether the command succeeded.

        `wait_for_turn` is called before each attempt, and returns False to give up.
        """
        attempt = 0
        while wait_for_turn():
            orders = self.wait_for_grant()
            if not orders.grant or orders.grant.attempt <= attempt:
                break
            attempt = orders.grant.attempt
            ending = self.run(orders)
            orders = self.report_exit(attempt, ending) or DISMISSED
            if ending.code == 0 and not ending.ended_by:
                return True
            if orders.is_over:
                break
        return False

    def wait_for_grant(self) -> KeeperOrders:
        """Returns orders that have a grant, or that say that the run is over."""
        while True:
            orders = self._send_with_retries(StatusReport(self._keeper))
            if orders.grant or orders.is_over:
                return orders
            time.sleep(0.01)

    def run(self, orders: KeeperOrders) -> Exit:
        """Runs one attempt, and returns once all of the command's processes are gone."""
        self._report_numbers = count(1)
        self._output = None
        assert orders.grant
        if orders.must_end:
            return Exit(at=time.time(), code=None, ended_by="service")

        subreaper = self._start(orders.grant)
        ending = self._supervise(orders.grant, subreaper)
        self._has_ended.set()
        for signum in ENDING_SIGNALS:
            signal.signal(signum, signal.SIG_DFL)
        return self._close_output(ending)

    def report_exit(
        self, attempt: int, ending: Exit, *, wait_for_service: bool = True
    ) -> KeeperOrders | None:
        """Sends the rest of the output, and then the exit.

        Returns None if the service is down and `wait_for_service` is off.
        """
        send = self._send_with_retries if wait_for_service else self._channel.send
        while True:
            if not self._unsent_report:
                self._unsent_report = self._closing_report(attempt, ending)
            report = self._unsent_report
            orders = send(report)
            if orders is None:
                return None
            self._unsent_report = None
            if report.exit or orders.is_over:
                return orders

    def _start(self, grant: Grant) -> Subreaper:
        handover = self._handover
        read_end = write_end = None
        if not self._warn_terminal:
            read_end, write_end = os.pipe()
        program = Program(
            command=handover.command,
            folder=handover.folder,
            environment=environment_for(handover, grant),
            output_fd=write_end,
        )
        adopt_orphans()  # If the subreaper is killed, the command's processes fall to the keeper.
        subreaper = Subreaper(program, grant.seconds, grant.grace_seconds)
        for signum in ENDING_SIGNALS:
            signal.signal(signum, lambda received, _: subreaper.end("signal", cause_of_signal(received)))
        if read_end is not None and write_end is not None:
            os.close(write_end)
            first_line = f"it runs in {handover.folder}" if handover.mailbox else None
            self._output = OutputReader(read_end, first_line)
            self._begin_provenance(program, subreaper)
        # The usage meter finds the granted GPUs through this variable.
        os.environ["CUDA_VISIBLE_DEVICES"] = program.environment["CUDA_VISIBLE_DEVICES"]
        return subreaper

    def _begin_provenance(self, program: Program, subreaper: Subreaper) -> None:
        """The folder may have changed during the wait, so the code is recorded now and not at the submit."""
        self._has_ended.clear()
        self._libraries = in_thread(libraries_of, program, subreaper.pid, self._has_ended)
        if self._handover.records_code:
            self._code = in_thread(record_code, program.command, Path(program.folder))

    def _with_provenance(self, report: StatusReport, *, wait: bool) -> StatusReport | None:
        """Returns None unless something is ready. The code may be too large to share a report with output."""
        if self._code and (wait or self._code.done()):
            found = self._code
            self._code = None
            return replace(report, code=None if found.exception() else found.result())
        if self._libraries and (wait or self._libraries.done()):
            versions = self._libraries
            self._libraries = None
            return replace(report, libraries=None if versions.exception() else versions.result())
        return None

    def _supervise(self, grant: Grant, subreaper: Subreaper) -> Exit:
        """Exchanges reports for orders until the command has ended."""
        usage = UsageMeter(grant, subreaper)
        ending = None
        for pause in pauses(0.05):
            usage.read()
            if not self._unsent_report:
                warning = self._check_limits(grant, subreaper, usage)
                self._unsent_report = self._running_report(grant.attempt, usage, warning)
            ending = ending or subreaper.wait(0)
            if ending:
                break

            orders = self._channel.send(self._unsent_report)
            if orders is not None:
                self._unsent_report = None
                grant = orders.grant or grant
                subreaper.set_time_limit(grant.seconds)
                if orders.must_end:
                    subreaper.end("service")
            ending = subreaper.wait(self._seconds_to_next_report(pause, was_answered=orders is not None))
        assert ending
        return ending

    def _seconds_to_next_report(self, pause: float, *, was_answered: bool) -> float:
        if not self._output:
            return min(pause, 2 * REPORT_SECONDS)
        if was_answered and self._output.has_more:
            return 0.05
        return min(pause, REPORT_SECONDS)

    def _close_output(self, ending: Exit) -> Exit:
        """Reads the last of the output. The first error that the command printed is the cause, if any."""
        if not self._output:
            return ending
        self._output.close()
        if ending.code is not None and not ending.ended_by:
            return replace(ending, cause=ending.cause or self._output.failure())
        return ending

    def _check_limits(self, grant: Grant, subreaper: Subreaper, usage: UsageMeter) -> str | None:
        """Returns the most urgent warning, and shows a new one on a lease's terminal."""
        warning = self._enforce_idle_limit(grant, subreaper, usage) or usage.excess_warning
        if self._warn_terminal:
            warning = self._time_warning(grant, subreaper) or warning
            if warning and warning != self._last_warning:
                self._warn_terminal(f"lease {self._handover.run}: {warning}")
        self._last_warning = warning
        return warning

    def _enforce_idle_limit(self, grant: Grant, subreaper: Subreaper, usage: UsageMeter) -> str | None:
        """Returns a warning once the GPU has been idle too long, and ends the command after the notice."""
        idle_seconds = time.monotonic() - usage.busy_at
        if not 0 < grant.idle_seconds < idle_seconds:
            return None
        notice = min(NOTICE_SECONDS, grant.idle_seconds / 2)
        if idle_seconds > grant.idle_seconds + notice:
            subreaper.end("idleness", f"its GPU was idle for {fmt.duration(idle_seconds)}")
        return (
            f"its GPU has been idle for {fmt.duration(grant.idle_seconds)}, "
            f"so it ends in {fmt.duration(notice)} unless that is used"
        )

    def _time_warning(self, grant: Grant, subreaper: Subreaper) -> str | None:
        notice = min(NOTICE_SECONDS, grant.seconds / 2)
        if subreaper.seconds_left >= notice:
            return None
        run_id = self._handover.run
        return f"its time is up in under {fmt.duration(notice)}: `raytrain extend {run_id} 1h` adds to it"

    def _running_report(self, attempt: int, usage: UsageMeter, warning: str | None) -> StatusReport:
        report = StatusReport(
            keeper=self._keeper,
            attempt=attempt,
            number=next(self._report_numbers),
            use=usage.use,
            readings=usage.readings,
            warning=warning,
        )
        return self._with_provenance(report, wait=False) or self._with_output(report, is_over=False)

    def _closing_report(self, attempt: int, ending: Exit) -> StatusReport:
        """The exit comes with the last of the output, since the service takes no report after it."""
        report = StatusReport(keeper=self._keeper, attempt=attempt, number=next(self._report_numbers))
        with_provenance = self._with_provenance(report, wait=True)
        if with_provenance:
            return with_provenance
        report = self._with_output(report, is_over=True)
        if self._output and self._output.has_more:
            return report
        return replace(report, exit=ending)

    def _with_output(self, report: StatusReport, *, is_over: bool) -> StatusReport:
        """Adds the next batch of log lines and metric records, and the command's progress."""
        if not self._output:
            return report
        lines, records = self._output.take_batch(is_over=is_over)
        progress = self._output.progress()
        warnings = [warning for warning in (report.warning, *progress.warnings) if warning]
        return replace(
            report,
            lines=lines,
            records=records,
            step=progress.step,
            total_steps=progress.total_steps,
            step_seconds=progress.step_seconds,
            warning="; ".join(warnings) or None,
        )

    def _send_with_retries(self, report: StatusReport) -> KeeperOrders:
        """Waits for a service that is down. One that never comes back counts as a dismissal."""
        deadline = time.monotonic() + SERVICE_TIMEOUT_SECONDS
        for pause in pauses(0.2):
            orders = self._channel.send(report)
            if orders is not None:
                return orders
            if time.monotonic() > deadline:
                break
            time.sleep(pause)
        return DISMISSED
