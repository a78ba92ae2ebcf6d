"""tqdm's bars. Neither training's nor evaluation's has a title, so training's is the one that lasts."""

import re
from dataclasses import dataclass

from raytrain.metrics import Record

_BAR = re.compile(
    r"\d%\|[^|]*\| *(\d{1,12})/(\d{1,12}) \[([\d:]{4,12})<([\d:]{4,12}|\?),"
    r" *(\d{1,12}(?:\.\d{0,12})?|\?)(it/s|s/it)[^\]]*\](\x1b?\[A)?"
)
_TITLE = re.compile(r"(\w[^:|\]}]*): +\d{0,2}$")
_TRAINING_TITLE = re.compile(r"(?i)(train(ing)?|steps?|training steps)")
MAX_BARS = 16


@dataclass(frozen=True)
class Bar:
    done: int
    total: int
    seconds: float  # in all, as far as it knows
    values: Record


class Bars:
    def __init__(self) -> None:
        self._by_total: dict[int, Bar] = {}
        self._training_total: int | None = None

    def forget(self) -> None:
        self._by_total = {}
        self._training_total = None

    def expect(self, total: int) -> None:
        self._training_total = total

    def read(self, line: str) -> bool:
        """True if the line moved training's bar."""
        found = _BAR.search(line)
        if not found or found[7]:  # one that moves the cursor up is nested in another
            return False
        title = _TITLE.search(line, max(0, found.start() - 80), found.start())
        if title and not _TRAINING_TITLE.fullmatch(title[1]):
            return False
        done = int(found[1])
        total = int(found[2])
        elapsed = _seconds(found[3])
        values: Record = {}
        if "?" not in (found[4], found[5]) and (rate := float(found[5])):
            step_ms = 1000 * (rate if found[6] == "s/it" else 1 / rate)
            values = {"step_ms": step_ms, "seconds_left": _seconds(found[4])}
        if total not in self._by_total and len(self._by_total) >= MAX_BARS:
            del self._by_total[min(self._by_total.values(), key=lambda bar: bar.seconds).total]
        bar = self._by_total[total] = Bar(done, total, elapsed + (values.get("seconds_left") or 0), values)
        return bar is self.training

    def drop_finished(self) -> None:
        """Once a step is logged beside a bar that still runs, those that ended before it were no training."""
        unfinished = {total: bar for total, bar in self._by_total.items() if bar.done < total}
        if unfinished:
            self._by_total = unfinished

    @property
    def training(self) -> Bar | None:
        if self._training_total is not None:
            return self._by_total.get(self._training_total)
        return max(self._by_total.values(), key=lambda bar: bar.seconds, default=None)


def _seconds(clock: str) -> float:
    return float(sum(int(part or 0) * 60**place for place, part in enumerate(reversed(clock.split(":")))))
