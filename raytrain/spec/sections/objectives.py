"""The sections `distill` and `dpo`."""

from typing import Annotated

from pydantic import Field
from pydantic.json_schema import SkipJsonSchema

from raytrain.spec.sections.factories import ObjectiveSection
from raytrain.spec.traits import Affects, Names
from raytrain.spec.values import Count, Number, Section, Text, expect

TEACHER_KEY = ("distill", "teacher")
_Positive = Annotated[Number, Field(gt=0, le=1000), expect("a number above 0, up to 1,000")]


class TeacherSize(Section):
    """What the estimates need to know of a teacher."""

    parameters: Count
    multiplied: Count  # the weights that each token is multiplied by
    attention_width: Count  # summed over its layers
    hidden: Count
    ffn: Count
    vocab: Count
    positions: Count


class Distill(ObjectiveSection):
    objective = "raytrain.training.objectives.distillation:Distillation"

    teacher: Annotated[Text, Names.MODEL]
    """The model whose predictions are learnt: a run, a folder or a Hub id, with the same tokenizer."""
    temperature: _Positive = 1.0
    """Both models' logits are divided by it before they are compared."""
    weight: Annotated[Number, Field(gt=0, le=1), expect("a number above 0, up to 1")] = 0.5
    """The teacher's share of the loss. The true tokens have the rest."""
    # The service fills it in from the teacher's config.
    size: SkipJsonSchema[Annotated[TeacherSize | None, Affects.NOTHING]] = None


class Dpo(ObjectiveSection):
    objective = "raytrain.training.objectives.dpo:Dpo"

    beta: _Positive = 0.1
    """The higher it is, the closer the model stays to `model.from`."""
    skip_ties: bool = False
    """Leave out and count the pairs whose answers are equal or empty, instead of refusing them."""
