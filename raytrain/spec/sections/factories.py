"""The keys by which a spec names its own code."""

from typing import Annotated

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
