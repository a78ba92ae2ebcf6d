"""How a spec names another run: as `NAME`, `NAME@STEP` or `NAME@best`, with or without `run:` before it."""

import re
from typing import NamedTuple

from pydantic import BaseModel

from raytrain.spec.traits import Names, Setting, naming

RUN_PREFIX = "run:"


class RunReference(NamedTuple):
    name: str
    at: str | None  # a step, `best`, or None for the run's end

    @classmethod
    def parse(cls, text: str) -> "RunReference":
        text = text.removeprefix(RUN_PREFIX)
        match = re.fullmatch(r"(.+)@([0-9]{1,18}|best)", text, re.DOTALL)
        return cls(match[1], match[2]) if match else cls(text, None)

    @property
    def has_a_step(self) -> bool:
        return self.at not in (None, "best")

    def __str__(self) -> str:
        return f"{RUN_PREFIX}{self.name}@{self.at}" if self.at else f"{RUN_PREFIX}{self.name}"


def models_named(spec: BaseModel) -> list[Setting]:
    """The keys of a spec or an evaluation that may name a run."""
    return naming(spec, Names.MODEL, Names.RUN)


def run_and_step(reference: str | None) -> tuple[str, int] | None:
    """Parses `run:ID@STEP`, which is how a resolved spec names a checkpoint. Anything else gives None."""
    if not reference or not reference.startswith(RUN_PREFIX):
        return None
    parsed = RunReference.parse(reference)
    return (parsed.name, int(str(parsed.at))) if parsed.has_a_step else None


def awaited_run(reference: str | None) -> str | None:
    """The id in `run:ID` or `run:ID@best`, which is how a stored spec names a run that was not over yet."""
    if not reference or not reference.startswith(RUN_PREFIX) or run_and_step(reference):
        return None
    return RunReference.parse(reference).name
