"""Every key that a spec can have, for hints and for the manual."""

from collections.abc import Iterator
from typing import Any, get_args

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from pydantic.json_schema import SkipJsonSchema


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
