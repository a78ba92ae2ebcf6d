"""A search among runs, and its answer."""

from dataclasses import dataclass
from typing import Any

from raytrain.types.runs import Run, RunList
from raytrain.utils import formatting as fmt


@dataclass(frozen=True, kw_only=True)
class FoundRun(Run):
    values: dict[str, Any]  # of the columns that were asked for

    def _cells(self) -> dict[str, str]:
        return super()._cells() | {key: fmt.setting(value) for key, value in self.values.items()}


@dataclass(frozen=True)
class Found:
    total: int  # on all pages
    runs: list[FoundRun]

    def _repr_html_(self) -> str:
        return RunList(self.runs)._repr_html_()


@dataclass(frozen=True)
class Keys:
    """What a search can go by."""

    columns: list[str]
    tags: list[str]
    projects: list[str]
