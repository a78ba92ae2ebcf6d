"""A diagnosis as text."""

import sys
from collections.abc import Sequence
from typing import TYPE_CHECKING

from raytrain.types.findings import Diagnosis, Finding, Severity
from raytrain.utils import formatting as fmt
from raytrain_cli.output import one_line, print_table, say, tell

if TYPE_CHECKING:
    from rich.table import Table

STYLES = {Severity.ERROR: "bold red", Severity.WARNING: "yellow", Severity.INFO: "dim"}


def findings_table(findings: Sequence[Finding]) -> "Table":
    from rich.table import Table
    from rich.text import Text

    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for finding in findings:
        table.add_row(Text(finding.severity, STYLES[finding.severity]), Text(one_line(finding.message)))
    return table


def print_findings(findings: Sequence[Finding]) -> None:
    from rich.console import Console

    console = Console(width=None if sys.stdout.isatty() else 10_000)
    with console.capture() as captured:
        console.print(findings_table(findings))
    for line in ["", *captured.get().splitlines()] if findings else ():
        print(line.rstrip())


def print_diagnosis(diagnosis: Diagnosis, everything: bool) -> None:
    say(diagnosis.headline)
    counts = (
        fmt.plural(diagnosis.train_records, "training record"),
        fmt.plural(diagnosis.eval_records, "evaluation"),
    )
    say(f"Format: {diagnosis.format}; {' and '.join(counts)}.")
    shown = [reading for reading in diagnosis.readings if everything or reading.is_main]
    if shown:
        say()
        rows = [[each.metric, fmt.number(each.value), each.unit, each.origin] for each in shown]
        print_table(["metric", ">value", "unit", "origin"], rows)
    print_findings(diagnosis.findings)


def print_warnings(findings: Sequence[Finding]) -> None:
    for finding in findings:
        if finding.severity is not Severity.INFO:
            tell(f"{finding.severity}: {finding.message}")
