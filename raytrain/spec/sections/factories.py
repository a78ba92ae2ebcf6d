"""The keys by which a spec names its own code, and the sections that choose an objective."""

from typing import Annotated, ClassVar, NamedTuple

from pydantic import Field, JsonValue

from raytrain.spec.traits import Affects, Names
from raytrain.spec.values import Section, Whole, expect

Reference = Annotated[
    str,
    Field(pattern=r"^([^\x00]{0,4000}/)?[A-Za-z_]\w*\.py:[A-Za-z_]\w*$"),
    expect("FILE.py:FUNCTION, such as my_model.py:build"),
]
Options = Annotated[dict[str, JsonValue] | None, Names.NOTHING]


class OwnFunction(NamedTuple):
    reference: str
    options: dict[str, JsonValue] | None


class Buildable(Section):
    factory: Annotated[Reference | None, Names.CODE, Affects.WEIGHTS] = None
    """A function of your own that builds this, as `FILE.py:FUNCTION`."""
    options: Options = None
    """Keyword arguments for the section's own function."""


class ModelStep(Section):
    """One call of a spec's own code on the way to its model."""

    function: Annotated[Reference, Names.NOTHING]
    options: Options = None
    seed: Whole
    is_factory: bool = False  # It gets a config. A patch gets the model.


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
