"""Whether raytrain works on this machine."""

import os
import signal
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from raytrain.errors import BadInput
from raytrain.utils.scratch import scratch_folder
from raytrain_cli.options import Json
from raytrain_cli.output import print_json, say, tell

if TYPE_CHECKING:
    from raytrain_cli.selftest.report import Check, SelftestReport

commands = typer.Typer()


@commands.command()
def selftest(
    only: Annotated[
        list[str] | None,
        typer.Option(help="Run only the checks whose name has this, and those that they need."),
    ] = None,
    as_json: Json = False,
) -> None:
    """Check this machine's GPUs and training, through a temporary service. It takes a few minutes."""
    from raytrain_cli.selftest.machine import versions
    from raytrain_cli.selftest.report import SelftestReport

    show = tell if as_json else say

    def show_check(check: "Check") -> None:
        first, *more = check.detail.splitlines() or [""]
        show("\n".join([f"{check.status:8} {check.name}: {first}", *(f"{'':11}{line}" for line in more)]))

    show(", ".join(f"{name} {version}" for name, version in versions().items()))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that its service is stopped
    report = SelftestReport(show_check)
    _check_all(report, only or [""])
    statuses = [check.status for check in report.checks]
    show(", ".join(f"{statuses.count(status)} {status}" for status in ("passed", "failed", "skipped")))
    if as_json:
        print_json({"versions": versions(), "checks": report.checks})
    if "failed" in statuses:
        raise typer.Exit(1)


def _check_all(report: "SelftestReport", only: list[str]) -> None:
    from raytrain_cli.selftest import machine
    from raytrain_cli.selftest.runs import CHECKS, RunChecks

    def is_wanted(name: str) -> bool:
        return any(part in name for part in only)

    names = ["driver", "cards", "families", "service", *CHECKS]
    unknown = [part for part in only if not any(part in name for name in names)]
    if unknown:
        raise BadInput(f'no check is named "{unknown[0]}"; there are: {", ".join(names)}')
    report.check("driver", machine.driver)
    cards = range(machine.count_cards())
    gpus = [index for index in cards if report.check(f"card {index}", partial(machine.card, index))]
    if not cards:
        report.check("cards", partial(machine.card, None))
    if is_wanted("families"):
        report.check("families", partial(machine.families, gpus[0] if gpus else None))
    if not any(map(is_wanted, ["service", *CHECKS])):
        return
    with scratch_folder() as folder:
        os.environ.update(RAYTRAIN_NODE_CACHE=str(folder / "node"), HF_HUB_OFFLINE="1")
        runs = RunChecks(folder, gpus)
        try:
            report.check("service", runs.start)
            for name in filter(is_wanted, CHECKS):
                report.check(name, partial(CHECKS[name], runs))
                runs.cancel_all()
        finally:
            runs.stop()
