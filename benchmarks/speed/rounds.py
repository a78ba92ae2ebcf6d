"""Runs the sides in turn, and prints medians, spreads and ratios."""

from collections.abc import Callable
from statistics import median
from typing import TypeVar

T = TypeVar("T")


def alternate(sides: dict[str, Callable[[], T]], rounds: int) -> dict[str, list[T]]:
    """Every other round goes backwards, so that a machine that drifts favours no side."""
    results: dict[str, list[T]] = {name: [] for name in sides}
    for number in range(rounds):
        for name in list(sides)[:: -1 if number % 2 else 1]:
            results[name].append(sides[name]())
    return results


def spread(values: list[float], style: str = ",.2f") -> str:
    return f"{median(values):{style}} ({min(values):{style}} to {max(values):{style}})"


def ratios(over: list[float], under: list[float]) -> str:
    """Round by round."""
    return spread([a / b for a, b in zip(over, under, strict=True)], ".3f")
