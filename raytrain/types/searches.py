"""A search among runs, and its answer."""

from dataclasses import dataclass
from typing import Any

from raytrain.types.runs import Run


@dataclass(frozen=True, kw_only=True)
class FoundRun(Run):
    values: dict[str, Any]  # of the columns that were asked for


@dataclass(frozen=True)
class Found:
    total: int  # on all pages
    runs: list[FoundRun]


@dataclass(frozen=True)
class Keys:
    """What a search can go by."""

    columns: list[str]
    tags: list[str]
    projects: list[str]
