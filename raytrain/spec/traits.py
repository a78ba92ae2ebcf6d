"""What a key declares about itself: what its text names, and how far it affects a run's result.

Anchoring, uploads, the access policy, comparisons, trunks and forks all derive their lists of keys from here.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import cache
from typing import Any, Literal, NamedTuple, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema

from raytrain.errors import Key


class Names(Enum):
    """Every key that takes free text declares one of these. A member's spec is refused where one does not."""

    NOTHING = auto()  # outside the spec
    DATA = auto()  # a file, a folder, a glob or an s3:// URL
    DATASET = auto()  # on the Hub
    TOKENIZER = auto()  # a local one, or a Hub id
    MODEL = auto()  # a folder, a Hub id or a run
    BENCHMARK = auto()  # a task of lm-eval, by its name or its YAML file
    CODE = auto()  # FILE.py:FUNCTION
    KILL_SWITCH = auto()  # a path whose existence is read
    OUTPUT = auto()  # a folder that the service writes to
    RUN = auto()  # whose owner is checked when it is looked up


class Affects(IntEnum):
    """From least to most. A section's holds for its keys, unless theirs is less. Default: `RESULT`."""

    NOTHING = auto()
    EXECUTION = auto()  # where and how it runs, and what is recorded and kept
    COURSE = auto()  # the result, but only from some step on, so runs that differ can share a trunk
    RESULT = auto()
    DATA_POSITION = auto()  # also which samples a step stands for, so a fork must keep it
    WEIGHTS = auto()  # also what a checkpoint holds, so a fork must keep it


class _Traits(NamedTuple):
    names: Names | None
    affects: Affects | None
    takes_text: bool


@dataclass(frozen=True)
class Setting:
    """One value of a spec that is no section."""

    key: Key
    section: Any
    attribute: str
    names: Names | None  # None only for free text that declares nothing
    affects: Affects

    @property
    def value(self) -> Any:
        return getattr(self.section, self.attribute)

    def set(self, value: Any) -> None:
        setattr(self.section, self.attribute, value)


def settings_of(section: BaseModel, key: Key = (), affects: Affects | None = None) -> Iterator[Setting]:
    """Those that are not None, in the schema's order."""
    for attribute, field in type(section).model_fields.items():
        value = getattr(section, attribute)
        traits = traits_of(type(section), attribute)
        inner = (*key, field.alias or attribute)
        effect = min(filter(None, (traits.affects, affects)), default=None)
        if isinstance(value, BaseModel):
            yield from settings_of(value, inner, effect)
        elif isinstance(value, list) and value and isinstance(value[0], BaseModel):
            for index, item in enumerate(value):
                yield from settings_of(item, (*inner, index), effect)
        elif value is not None:
            is_text = traits.takes_text and isinstance(value, str | list | dict)
            yield Setting(
                inner,
                section,
                attribute,
                traits.names if is_text else Names.NOTHING,
                effect or Affects.RESULT,
            )


def naming(spec: BaseModel, *kinds: Names) -> list[Setting]:
    return [setting for setting in settings_of(spec) if setting.names in kinds]


@cache
def traits_of(section: type[BaseModel], attribute: str) -> _Traits:
    field = section.model_fields[attribute]
    parts = [*field.metadata, *_parts(field.annotation)]
    return _Traits(
        names=next((part for part in parts if isinstance(part, Names)), None),
        affects=next((part for part in parts if isinstance(part, Affects)), None),
        takes_text=any(part is str for part in parts),
    )


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in () if get_origin(annotation) is Literal else get_args(annotation):
        yield from _parts(argument)


def keys_of(section: type[BaseModel]) -> dict[tuple[str, ...], FieldInfo]:
    """In the schema's order. The keys of a list's items stand right under the list's."""
    return dict(_walk(section, ()))


def _walk(annotation: Any, prefix: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], FieldInfo]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        for name, field in annotation.model_fields.items():
            if any(type(marker) is SkipJsonSchema for marker in field.metadata):
                continue  # Only the service sets this key.
            key = (*prefix, field.alias or name)
            yield key, field
            yield from _walk(field.annotation, key)
    else:
        for argument in get_args(annotation):
            yield from _walk(argument, prefix)
