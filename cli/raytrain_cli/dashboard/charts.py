"""Curves in a terminal's cells."""

import math
from collections.abc import Callable, Sequence

from rich.text import Text
from textual.widget import Widget
from textual_plotext import PlotextPlot

from raytrain.metrics import Record
from raytrain.utils import formatting as fmt

_BARS = "▁▂▃▄▅▆"  # taller ones would run into the line above


class LossChart(PlotextPlot):
    def show(self, curve: Sequence[Record], earlier_curves: Sequence[Sequence[Record]] = ()) -> None:
        has_steps = all(
            record.get("step") is not None for each in (*earlier_curves, curve) for record in each
        )
        self.plt.clear_data()
        self.plt.frame(False)
        series = [(each, "loss", "gray", "braille") for each in earlier_curves]
        series += [(curve, "loss", "cyan", "braille"), (curve, "val_loss", "orange", "dot")]
        ends = []
        for records, name, colour, marker in series:
            points = [
                (record["step"] or 0 if has_steps else place, value)
                for place, record in enumerate(records, start=1)
                if (value := record.get(name)) is not None
            ]
            if points:
                draw = self.plt.plot if name == "loss" else self.plt.scatter
                draw(*map(list, zip(*points, strict=True)), color=colour, marker=marker)
                ends += [
                    points[0],
                    points[-1],
                    min(points, key=lambda p: p[1]),
                    max(points, key=lambda p: p[1]),
                ]
        if ends:
            self._label_axes(*zip(*ends, strict=True))
        axis = "by step" if has_steps else "by record"
        self.border_subtitle = f"{axis}; earlier stages in grey" if earlier_curves else axis
        self.refresh()

    def _label_axes(self, steps: Sequence[float], losses: Sequence[float]) -> None:
        across, up = (
            [min(each) + (max(each) - min(each)) * n / 4 for n in range(5)] for each in (steps, losses)
        )
        whole = sorted({float(round(step)) for step in across})
        self.plt.xticks(whole, [fmt.count(step) for step in whole])
        self.plt.yticks(up, [f"{loss:.3g} " for loss in up])


class Gauge(Widget):
    """One line: a metric's name, its course from 0 up, and its last value."""

    def __init__(self, label: str, metric: str, say: Callable[[float], str]) -> None:
        super().__init__(id=metric)
        self._label = label
        self._metric = metric
        self._say = say
        self._values: list[float] = []

    def show(self, curve: Sequence[Record]) -> None:
        self._values = [value for record in curve if (value := record.get(self._metric)) is not None]
        self.display = bool(self._values)
        self.refresh()

    def render(self) -> Text:
        if not self._values:
            return Text()
        width = max(1, self.size.width - 21)
        top = max(self._values) or 1
        shown = self._values[:: -math.ceil(len(self._values) / width)][::-1]
        bars = "".join(_BARS[round((len(_BARS) - 1) * max(0, value) / top)] for value in shown)
        return Text.assemble(
            (f"{self._label:<9}", "dim"), f"{self._say(self._values[-1]):>11} ", (bars, "cyan")
        )
