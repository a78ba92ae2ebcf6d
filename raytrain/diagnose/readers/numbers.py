"""Numbers as logs write them."""

import re
from collections.abc import Iterable, Mapping

from raytrain.metrics import Record

_SUFFIXES = {"K": 1e3, "M": 1e6, "G": 1e9, "B": 1e9, "T": 1e12, "P": 1e15, "TFLOPS": 1e12, "GFLOPS": 1e9}
_SCALED = re.compile(r"(.*\d)([A-Z]+)")
_AS_GOOD_AS_INFINITE = 1e100  # below it, sums and products cannot overflow
Names = Mapping[str, str | tuple[str, float]]  # a log's name for a metric, to ours and a factor


def record_of(pairs: Iterable[tuple[str, object]], names: Names) -> Record:
    """What is no number is left out. A name that raytrain has none for stays as it is."""
    record: Record = {}
    for name, text in pairs:
        try:
            value = _number(text)
        except (ValueError, TypeError, KeyError, OverflowError):
            continue
        ours = names.get(name, name)
        name, factor = (ours, 1.0) if isinstance(ours, str) else ours
        record[name] = value * factor if abs(value) < _AS_GOOD_AS_INFINITE else None
    return record


def _number(text: object) -> float:
    if isinstance(text, str) and text[-1:].isupper() and (scaled := _SCALED.fullmatch(text)):
        return float(scaled[1]) * _SUFFIXES[scaled[2]]
    return float(text)  # type: ignore[arg-type]


def fields_of(line: str) -> list[tuple[str, str]]:
    """Those of `name: value | name: value`."""
    parts = (part.rpartition(":") for part in line.split("|"))
    return [(name.strip(), value.strip()) for name, _, value in parts if name]
