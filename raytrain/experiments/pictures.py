"""Curves and fits as image files. It uses no pyplot, whose state the API's threads would share."""

import io
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

from raytrain.errors import BadInput
from raytrain.metrics import Record
from raytrain.types.comparisons import Axis, Comparison, Fit, Line, name_of
from raytrain.utils import formatting as fmt

_COLOURS = ("#2563eb", "#d97706", "#15803d", "#dc2626", "#9333ea", "#0891b2", "#db2777", "#6b7280")
_FEW_POINTS = 25


def curve_picture(records: Sequence[Record], kind: str) -> bytes:
    """One run's training and validation loss."""
    figure = Figure((6.4, 3.4), layout="constrained")
    axes = _axes(figure.add_subplot(), "step", "loss")
    lines = [
        Line(label, [(each["step"] or 0, loss) for each in records if (loss := each.get(name)) is not None])
        for name, label in (("loss", "training"), ("val_loss", "validation"))
    ]
    _draw(axes, lines)
    _legend(figure, [drawn for drawn, line in zip(axes.lines, lines, strict=True) if line.points])
    return _encoded(figure, kind)


@dataclass(frozen=True)
class Look:
    title: str | None = None
    labels: Sequence[str] = ()  # of the first rows
    axis: Axis | None = None
    log_x: bool = False
    log_y: bool = False
    y_range: tuple[float, float] | None = None


def comparison_picture(comparison: Comparison, kind: str, look: Look | None = None) -> bytes:
    figure = Figure((10, 4.6), layout="constrained")
    look = look or Look()
    if look.title:
        figure.suptitle(_printable(look.title), parse_math=False)
    for column, overlay in enumerate(comparison.overlays, start=1):
        axis = look.axis or overlay.axis
        lacking = [line.label for line in overlay.lines if line.points and axis not in line.factors]
        if lacking:
            raise BadInput(f"the {axis} of {lacking[0]} are not known")
        scales = {"xscale": "log" if look.log_x else "linear", "yscale": "log" if look.log_y else "linear"}
        axes = figure.add_subplot(1, len(comparison.overlays), column, **scales)
        _axes(axes, "FLOPs" if axis == "flops" else axis, _printable(name_of(overlay.metric)))
        labels = [*look.labels, *(line.label for line in overlay.lines[len(look.labels) :])]
        lines = [
            Line(label, [(x * line.factors[axis], y) for x, y in line.points], line.band)
            for line, label in zip(overlay.lines, labels, strict=False)
        ]
        _draw(axes, lines)
        values = [value for line in overlay.lines for _, value in line.points]
        if look.y_range:
            axes.set_ylim(*look.y_range)
        elif max(values) > overlay.ceiling:
            axes.set_ylim(min(values) - 0.05 * (overlay.ceiling - min(values)), overlay.ceiling)
    if figure.axes:
        _legend(figure, list(figure.axes[0].lines))
    else:
        figure.text(0.5, 0.5, "No run has logged a step yet.", ha="center")
    return _encoded(figure, kind)


def fit_picture(fit: Fit, kind: str) -> bytes:
    """The loss against tokens for each size, and against size for each budget."""
    figure = Figure((10, 4.6), layout="constrained")
    figure.suptitle(str(fit.law) if fit.law else "These points cannot support a fit", fontsize=11)
    for column, (across, within) in enumerate((("tokens", "parameters"), ("parameters", "tokens")), start=1):
        axes = figure.add_subplot(1, 2, column, xscale="log" if fit.points else "linear")
        _axes(axes, across, name_of(fit.measure))
        if fit.points:
            _draw_slices(axes, fit, across, within)
    return _encoded(figure, kind)


def _draw_slices(axes: Axes, fit: Fit, across: str, within: str) -> None:
    def draw_law(level: float, colour: Any, style: str) -> None:
        if fit.law:
            span = np.geomspace(min(places), max(places), 60)
            losses = [fit.law.loss(**{across: x, within: level}) for x in span]
            axes.plot(span, losses, style, color=colour, linewidth=1.2)

    places = [getattr(each, across) for each in (*fit.points, fit.prediction) if each]
    levels = sorted({getattr(point, within) for point in fit.points})
    for index, level in enumerate(levels):
        colour = colormaps["viridis"](0.85 * index / max(1, len(levels) - 1))
        own = [
            (getattr(point, across), point.loss) for point in fit.points if getattr(point, within) == level
        ]
        is_named = index % (1 + len(levels) // len(_COLOURS)) == 0
        label = f"{fmt.count(level)} {within}" if is_named else None
        axes.plot(*zip(*own, strict=True), "o", color=colour, markersize=5, label=label)
        draw_law(level, colour, "-")
    if fit.prediction:
        loss = fit.prediction.loss
        level = getattr(fit.prediction, within)
        red = _COLOURS[3]
        errors = [[loss.value - loss.low], [loss.high - loss.value]]
        label = f"{fmt.count(level)}, predicted"
        axes.errorbar(
            places[-1], loss.value, errors, fmt="D", color=red, capsize=4, markersize=4, label=label
        )
        draw_law(level, red, ":")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5) if max(places) < 300 * min(places) else (1,)))
    axes.xaxis.set_minor_formatter(NullFormatter())
    axes.legend(frameon=False, fontsize=9)


def _axes(axes: Axes, across: str, up: str) -> Axes:
    axes.set_xlabel(across)
    axes.set_ylabel(up, parse_math=False)
    if across not in ("FLOPs", "seconds"):
        axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: fmt.count(value)))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(color="#e5e7eb", linewidth=0.7)
    return axes


def _draw(axes: Axes, lines: Sequence[Line]) -> None:
    for index, (line, colour) in enumerate(zip(lines, _COLOURS, strict=False)):
        across, up = np.reshape(line.points, (-1, 2)).T
        marker = "o" if len(line.points) < _FEW_POINTS else ""
        label = _printable(line.label)
        on_top = 3 - index / len(lines)
        axes.plot(across, up, color=colour, marker=marker, ms=3.5, lw=1.4, label=f" {label}", zorder=on_top)
        if line.band:
            axes.fill_between(across, *np.transpose(line.band), color=colour, alpha=0.18, linewidth=0)


def _printable(text: str) -> str:
    return "".join(each if each.isprintable() else " " for each in text)


def _legend(figure: Figure, lines: Sequence[Any]) -> None:
    if lines:
        columns = 2 if max(len(line.get_label()) for line in lines) > 20 else 4
        legend = figure.legend(
            handles=lines, loc="outside lower center", ncols=columns, frameon=False, fontsize=9
        )
        for text in legend.get_texts():
            text.set_parse_math(False)


def _encoded(figure: Figure, kind: str) -> bytes:
    buffer = io.BytesIO()
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing")  # a name in a script that the font lacks
        figure.savefig(buffer, format=kind, dpi=130, bbox_inches="tight")
    return buffer.getvalue()
