"""A comparison and a scaling fit, in the terminal."""

import os
import shutil
import sys
import textwrap
from collections.abc import Callable, Iterable

from raytrain.types.comparisons import CODE_KEYS, CONFIDENCE, Comparison, Estimate, Fit, Overlay, Row, name_of
from raytrain.utils import formatting as fmt
from raytrain_cli.output import one_line, print_fields, print_table, say

_COLOURS = (33, 208, 34, 196, 135, 37, 205, 244)  # of the 256, close to those of the page
_MAX_WIDTH = 110
_HEIGHT = 16
_MAX_CELL = 40
_MAX_SETTING_COLUMNS = 3


def show_comparison(comparison: Comparison) -> None:
    _print_rows(comparison)
    if comparison.overlays:
        # Short runs are validated once or twice, which makes no curve.
        curved = (each for each in comparison.overlays if any(len(line.points) > 3 for line in each.lines))
        _print_overlay(next(curved, comparison.overlays[0]))
    _print_paragraphs([*comparison.notes, *(f"Item by item, {each}." for each in comparison.differences)])
    if comparison.verdict.kind != "refused":  # that one is the command's error
        _print_paragraphs([comparison.verdict.message])


def _print_rows(comparison: Comparison) -> None:
    """Many settings get a table of their own, so that the scores stay on the screen."""
    rows = comparison.rows
    shown = [key for key in comparison.keys if key not in CODE_KEYS]
    keys = [one_line(key) for key in shown]
    settings = [[fmt.shortened(fmt.setting(row.settings[key]), _MAX_CELL) for key in shown] for row in rows]
    columns = {
        ">#": [str(number) for number in range(1, len(rows) + 1)],
        **({"~label": [row.label for row in rows]} if comparison.is_by_name else {}),
        "run": [row.runs[0] + (f" +{len(row.runs) - 1}" if row.runs[1:] else "") for row in rows],
        "state": [row.state for row in rows],
        ">seeds": [str(row.seeds) for row in rows],
        _score_header(comparison.measure): [fmt.loss(row.score) for row in rows],
        **({"behind by": [str(row.gap or "") for row in rows]} if any(row.gap for row in rows) else {}),
        **{
            _score_header(measure): [fmt.loss(row.scores[measure].score) for row in rows]
            for measure in comparison.measures[1:]
        },
        ">tokens": [tokens_of(row) if row.tokens else "-" for row in rows],
        ">time": [fmt.duration(row.seconds) for row in rows],
        ">GPU-h": [f"{row.gpu_hours:.2f}" for row in rows],
    }
    by_setting = {f"~{key}": [each[index] for each in settings] for index, key in enumerate(keys)}
    first = {name: columns[name] for name in (">#", "~label") if name in columns}
    joined = first | by_setting | columns
    width = sum(max(len(name), *map(len, cells)) + 2 for name, cells in joined.items())
    if not sys.stdout.isatty() or width <= shutil.get_terminal_size().columns or not keys:
        columns = joined
    elif len(keys) > max(_MAX_SETTING_COLUMNS, len(rows)):
        print_table(["~setting", *(f"~{n}" for n in columns[">#"])], zip(keys, *settings, strict=True))
        say()
    else:
        print_table([">#", *by_setting], zip(columns[">#"], *by_setting.values(), strict=True))
        say()
    print_table(list(columns), zip(*columns.values(), strict=True))


def _score_header(measure: str) -> str:
    return f">{one_line(measure.removeprefix('eval/'))}"


def tokens_of(row: Row) -> str:
    if row.min_tokens in (None, row.tokens):
        return fmt.count(row.tokens)
    return f"{fmt.count(row.min_tokens)} to {fmt.count(row.tokens)}"


def _print_overlay(overlay: Overlay) -> None:
    """Without colours, each curve is drawn with its row's number."""
    import plotext

    has_colour = sys.stdout.isatty() and not os.environ.get("NO_COLOR")
    lines = [
        (number, [(x, min(y, overlay.ceiling)) for x, y in line.points], line.label, colour)
        for number, (line, colour) in enumerate(zip(overlay.lines, _COLOURS, strict=False), start=1)
        if line.points
    ]
    plotext.clear_figure()
    plotext.theme("clear")
    plotext.limit_size(False, False)
    plotext.plot_size(max(30, min(_MAX_WIDTH, shutil.get_terminal_size().columns)), _HEIGHT)
    for number, points, _, colour in reversed(lines):  # the best is drawn last, so on top
        marker = "braille" if has_colour and len(points) > 1 else str(number)
        plotext.plot(*zip(*points, strict=True), marker=marker, color=colour)
    across, up = (
        [min(each) + (max(each) - min(each)) * n / 4 for n in range(5)]
        for each in zip(*(point for _, points, _, _ in lines for point in points), strict=True)
    )
    plotext.xticks(across, [fmt.count(tokens) for tokens in across])
    plotext.yticks(up, [f"{loss:.3f}" for loss in up])
    picture = plotext.build()
    say(f"\n{overlay.title} by {overlay.axis}")
    for text in (picture if has_colour else plotext.uncolorize(picture)).splitlines():
        print(text.rstrip())
    for number, _, label, colour in lines:
        key = f"\x1b[38;5;{colour}m━━ {number}\x1b[0m" if has_colour else number
        is_cut = any(loss > overlay.ceiling for _, loss in overlay.lines[number - 1].points)
        print(f"  {key}  {one_line(label)}" + (" (cut off at the top)" if is_cut else ""))


def _print_paragraphs(paragraphs: Iterable[str]) -> None:
    width = min(_MAX_WIDTH, shutil.get_terminal_size().columns) if sys.stdout.isatty() else 10_000
    lines = [
        line for each in paragraphs for line in textwrap.wrap(one_line(each), width, break_on_hyphens=False)
    ]
    if lines:
        say("\n" + "\n".join(lines))


def show_fit(fit: Fit) -> None:
    if fit.points:
        print_table(
            [">parameters", ">tokens", ">runs", f">{fit.measure}", ">fitted", ">off by"],
            (
                [
                    fmt.count(point.parameters),
                    fmt.count(point.tokens),
                    str(len(point.runs)),
                    fmt.loss(point.loss),
                    fmt.loss(point.fitted),
                    f"{point.loss / point.fitted - 1:+.1%}" if point.fitted else "-",
                ]
                for point in fit.points
            ),
        )
    law = fit.law
    if law:
        say(f"\n{law}, for N parameters and D tokens. Intervals are {CONFIDENCE:.0%}.")
        fields = [(name, _range(getattr(law, name), "{:.3f}".format)) for name in ("E", "alpha", "beta")]
        print_fields([*fields, ("scatter", f"{law.scatter:.2%}")])
    measure = name_of(fit.measure)
    run = fit.prediction
    if run:
        say(f"\nA run of {fmt.count(run.parameters)} parameters on {fmt.count(run.tokens)} tokens:")
        print_fields([(measure, _range(run.loss, fmt.loss))])
    best = fit.optimum
    if best:
        say(f"\nThe best run for {best.compute:.3g} FLOPs:")
        sizes = [(name, _range(getattr(best, name), fmt.count)) for name in ("parameters", "tokens")]
        print_fields([*sizes, (measure, _range(best.loss, fmt.loss))])
    _print_paragraphs(fit.notes)


def _range(estimate: Estimate, said: Callable[[float], str]) -> str:
    return f"{said(estimate.value)} ({said(estimate.low)} to {said(estimate.high)})"
