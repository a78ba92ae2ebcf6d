"""Writing to the terminal. Users' text is never read as markup or as a control sequence."""

import re
import sys
from collections.abc import Iterable, Sequence

import msgspec

from raytrain.errors import (
    BadInput,
    Forbidden,
    NotFound,
    NotSignedIn,
    RaytrainError,
    ServiceUnreachable,
    SpecError,
)
from raytrain.utils.formatting import storable

INTERRUPTED = 130  # the exit code after Ctrl-C
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")
STATE_STYLES = {
    **dict.fromkeys(("succeeded", "ready"), "green"),
    **dict.fromkeys(("running", "busy", "building"), "cyan"),
    **dict.fromkeys(("paused", "drained"), "yellow"),
    "failed": "red",
}
_ERROR_KINDS = {
    NotFound: "not_found",
    BadInput: "bad_input",
    NotSignedIn: "not_signed_in",
    Forbidden: "forbidden",
    ServiceUnreachable: "unreachable",
    RaytrainError: "failed",
}
_owes_json = False  # `--json` was given, and stdout has no document yet.


def harmless(text: str) -> str:
    return _CONTROL.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def one_line(text: str) -> str:
    return harmless(text).replace("\n", "\\n").replace("\t", " ")


def spreadsheet_text(text: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    text = one_line(text)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text


def say(text: str = "") -> None:
    print(harmless(text), flush=True)


def tell(text: str) -> None:
    """For what is not the command's result."""
    print(harmless(text), file=sys.stderr, flush=True)


def refusals_as_json(is_wanted: bool) -> None:
    global _owes_json
    _owes_json = is_wanted


def refuse(error: RaytrainError) -> None:
    """Under `--json`, prints the error in the API's form, unless stdout has its one document already."""
    if not _owes_json:
        return
    kind = next(name for cause, name in _ERROR_KINDS.items() if isinstance(error, cause))
    problems = [
        {"key": each.key, "message": storable(each.message), "place": each.place and storable(each.place)}
        for each in (error.problems if isinstance(error, SpecError) else ())
    ]
    print_json({"error": storable(str(error)), "kind": kind, "problems": problems})


def print_json(value: object) -> None:
    refusals_as_json(False)
    sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(value)) + b"\n")
    sys.stdout.buffer.flush()


def print_table(headers: Sequence[str], rows: Iterable[Sequence[str]], title: str | None = None) -> None:
    """A header that starts with > aligns right, and one that starts with ~ may wrap."""
    from rich.console import Console
    from rich.table import Table
    from rich.text import Text

    console = Console(width=None if sys.stdout.isatty() else 10_000)
    table = Table(box=None, pad_edge=False, padding=(0, 1), header_style="dim")
    for header in headers:
        table.add_column(
            header.lstrip(">~"),
            justify="right" if header.startswith(">") else "left",
            no_wrap=not header.startswith("~"),
            overflow="fold",
        )
    for row in rows:
        styles = (
            STATE_STYLES.get(cell, "") if name == "state" else ""
            for name, cell in zip(headers, row, strict=True)
        )
        table.add_row(*(Text(one_line(cell), style) for cell, style in zip(row, styles, strict=True)))
    with console.capture() as captured:
        if title:
            console.print(Text(f"\n{title}", "bold"))
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()), flush=True)


def print_fields(fields: Iterable[tuple[str, str | None]]) -> None:
    shown = [(name, value) for name, value in fields if value]
    width = max(len(name) for name, _ in shown)
    for name, value in shown:
        say(f"{name:<{width}}  {one_line(value)}")
