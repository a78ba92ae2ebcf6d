"""A range that a sweep draws from, such as `log:1e-4:1e-2`."""

import math
import random
import re
from dataclasses import dataclass

from pydantic import TypeAdapter

from raytrain.errors import BadInput
from raytrain.experiments.key_types import KeyType, type_of
from raytrain.spec.values import Duration, as_count

_RANGE = re.compile(r"(log|uniform|int):([^:]*):([^:]*)", re.IGNORECASE)


@dataclass(frozen=True)
class Range:
    kind: str
    low: float
    high: float
    is_whole: bool

    def draw(self, rng: random.Random) -> float:
        """A draw has about three digits, so that it can be read in a run's name."""
        return self._draw_whole(rng) if self.is_whole else self._draw_real(rng)

    def _draw_real(self, rng: random.Random) -> float:
        drawn = self._between(self.low, self.high, rng)
        rounded = float(f"{drawn:.3g}")
        # An end may mean something else: a warm-up of 1 is one step, and not the whole run.
        if not self.low < rounded < self.high:
            rounded = float(f"{drawn:.8g}")
        return min(self.high, max(self.low, rounded))

    def _draw_whole(self, rng: random.Random) -> int:
        low = math.ceil(self.low)
        high = math.floor(self.high)
        if self.kind == "int":
            return rng.randint(low, high)
        # Without the halves, rounding would give each end only half of its chance.
        drawn = round(self._between(low - 0.5, high + 0.5, rng))
        digits = len(str(min(abs(drawn), high - low)))
        return min(high, max(low, round(drawn, min(0, 3 - digits))))

    def _between(self, low: float, high: float, rng: random.Random) -> float:
        if self.kind == "log":
            return math.exp(rng.uniform(math.log(low), math.log(high)))
        return rng.uniform(low, high)


def range_in(key: str, text: str, key_type: KeyType | None = None) -> Range | None:
    """Returns None if the text does not have the form of a range. By default, `key` is a spec's."""
    match = _RANGE.fullmatch(text.strip())
    if not match:
        return None
    key_type = key_type or type_of(key)
    if key_type is KeyType.OTHER:
        raise BadInput(f"{key} takes no range: list its values, with commas between them")
    kind = match[1].lower()
    low = _end(match[2], key_type)
    high = _end(match[3], key_type)
    if not (math.isfinite(high - low) and low < high and (kind != "log" or low > 0)):
        above_zero = " and above 0" if kind == "log" else ""
        raise BadInput(f"{key}: a range is {kind}:LOW:HIGH, with LOW below HIGH{above_zero}")

    is_in_steps = key_type is KeyType.STEPS_OR_SHARE and high > 1
    if is_in_steps and 0 < low < 1:
        raise BadInput(f"{key}: {low:g} is a share of the run, and {high:g} is steps. Give both ends alike")
    is_whole = kind == "int" or key_type is KeyType.WHOLE or is_in_steps
    if is_whole and math.ceil(low) > high:
        raise BadInput(f"{key}: there is no whole number from {low:g} to {high:g}")
    return Range(kind, low, high, is_whole)


def _end(text: str, key_type: KeyType) -> float:
    """Returns NaN for what is no number."""
    try:
        if key_type is KeyType.DURATION:
            return float(TypeAdapter(Duration).validate_python(text))
        return float(as_count(text))
    except ValueError:
        return math.nan
