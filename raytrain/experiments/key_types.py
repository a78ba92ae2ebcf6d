"""What kind of value a spec's key takes, as far as a sweep must know to read its values and to draw them."""

from collections.abc import Iterator
from enum import Enum, auto
from functools import cache
from typing import Any, Literal, get_args, get_origin

from raytrain.spec import Spec
from raytrain.spec.families import FAMILIES
from raytrain.spec.traits import keys_of
from raytrain.spec.values import Duration


class KeyType(Enum):
    WHOLE = auto()
    REAL = auto()
    STEPS_OR_SHARE = auto()  # a whole number of steps, or a share of the run below 1
    DURATION = auto()  # where `10m` is ten minutes, and not ten million
    TEXT = auto()
    OTHER = auto()  # a choice, a switch or a section
    UNKNOWN = auto()  # an option of the user's own code, or a key that the spec will refuse


def type_of(key: str) -> KeyType:
    """`key` is dotted, as in an override."""
    parts = tuple(part for part in key.split(".") if not part.isdecimal())
    if parts[:2] == ("model", "config") and len(parts) == 3:
        return _type_of_config_field(parts[2])
    if parts[:3] == ("data", "stages", "weights") and key.count(".") > 3:
        return KeyType.REAL
    if parts not in _annotations():
        return KeyType.UNKNOWN
    types = list(_types_in(_annotations()[parts]))
    if Duration in types:
        return KeyType.DURATION
    if int in types:
        return KeyType.STEPS_OR_SHARE if float in types else KeyType.WHOLE
    if float in types:
        return KeyType.REAL
    return KeyType.TEXT if str in types else KeyType.OTHER


def _type_of_config_field(name: str) -> KeyType:
    types = {each for family in FAMILIES.values() for each in family.fields.get(name, ())}
    if float in types:
        return KeyType.REAL
    if int in types:
        return KeyType.WHOLE
    return KeyType.OTHER if types else KeyType.UNKNOWN


@cache
def _annotations() -> dict[tuple[str, ...], Any]:
    return {key: field.annotation for key, field in keys_of(Spec).items()}


def _types_in(annotation: Any) -> Iterator[Any]:
    yield annotation
    if get_origin(annotation) is not Literal:
        for argument in get_args(annotation):
            yield from _types_in(argument)
