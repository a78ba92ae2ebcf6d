"""The keys by which a spec names its own code, and the sections that choose an objective."""

from typing import Annotated, ClassVar

from pydantic import Field, JsonValue

from raytrain.spec.traits import Affects, Names
from raytrain.spec.values import Section, expect

Reference = Annotated[
    str,
    Field(pattern=r"^([^\x00]{0,4000}/)?[A-Za-z_]\w*\.py:[A-Za-z_]\w*$"),
    expect("FILE.py:FUNCTION, such as my_model.py:build"),
]


class Buildable(Section):
    factory: Annotated[Reference | None, Names.CODE, Affects.WEIGHTS] = None
    """A function of your own that builds this, as `FILE.py:FUNCTION`."""
    options: Annotated[dict[str, JsonValue] | None, Names.NOTHING] = None
    """Keyword arguments for it."""


class ObjectiveSection(Section):
    """A section that has the run minimise something other than the next token's cross-entropy."""

    objective: ClassVar[str]  # MODULE:CLASS of its `Objective`, which only a worker imports

    @property
    def is_active(self) -> bool:
        return True


class Loss(Buildable, ObjectiveSection):
    objective = "raytrain.training.objectives.custom:CustomLoss"

    @property
    def is_active(self) -> bool:
        return self.factory is not None
