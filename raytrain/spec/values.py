"""The kinds of value that a spec holds, each with the words that an error uses for it."""

import math
import re
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import (
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    PlainSerializer,
    StringConstraints,
    TypeAdapter,
    ValidationError,
    ValidatorFunctionWrapHandler,
    WithJsonSchema,
    WrapValidator,
    model_validator,
)

from raytrain.errors import Key
from raytrain.spec.traits import Names
from raytrain.utils.formatting import storable

MAX_COUNT = 10**15
MAX_SIZE = 2**50
MAX_NAME_LENGTH = 200

_COUNT = r"^([0-9][0-9_]{0,24}(?:\.[0-9]{1,15})?(?:[eE]\+?[0-9]{1,2})?) ?([kKmMbBtT]?)$"
_MULTIPLIERS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "t": 10**12}
_DURATION_PART = r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([smhd])"
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}


class Section(BaseModel):
    """A mapping in a spec. A key that is left blank counts as not given."""

    model_config = ConfigDict(
        extra="forbid", use_attribute_docstrings=True, defer_build=True, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_blank_keys(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        return {key: value for key, value in given.items() if value is not None or key not in known}

    def default(self, **values: Any) -> None:
        """Set each key that the spec does not give."""
        for key, value in values.items():
            if key not in self.model_fields_set:
                setattr(self, key, value)


class Conflict(ValueError):
    """A value that does not go with the others. `key` leads to it from the section that raises."""

    def __init__(self, key: str | Key, message: str) -> None:
        super().__init__(message)
        self.key = (key,) if isinstance(key, str) else key


def derived() -> Any:
    """The default of a key whose value follows from the rest of the spec."""
    return Field(default_factory=int)


def expect(description: str) -> WrapValidator:
    """Replace pydantic's error for each branch of a union with one sentence."""

    def validate(value: Any, handler: ValidatorFunctionWrapHandler) -> Any:
        try:
            return handler(value)
        except ValidationError:
            raise ValueError(f"expected {description}, not {describe(value)}") from None

    return WrapValidator(validate)


def describe(value: Any) -> str:
    if isinstance(value, dict):
        return "a mapping"
    if isinstance(value, list):
        return "a list" if value else "an empty list"
    if isinstance(value, str):
        return storable(f'"{value[:60]}"')
    return "nothing" if value is None else str(value).lower()[:60]


def _not_a_boolean(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("not a number")
    return value


def _expand_count(value: Any) -> Any:
    if isinstance(value, str) and (match := re.match(_COUNT, value.strip())):
        return Decimal(match[1].replace("_", "")) * _MULTIPLIERS[match[2].lower()]
    return _not_a_boolean(value)


def as_count(value: Any) -> Any:
    """`20M` as a number. Anything else stays as it is."""
    count = _expand_count(value) if isinstance(value, str) else value
    return value if not isinstance(count, Decimal) else int(count) if count == int(count) else float(count)


def _expand_percent(value: Any) -> Any:
    match = isinstance(value, str) and re.fullmatch(r"([0-9]{1,3}(?:\.[0-9]{1,15})?) ?%", value.strip())
    return float(Decimal(match[1]) / 100) if match else _not_a_boolean(value)


def _steps_or_share(value: Any) -> Any:
    """A whole number is steps, also as `2e3`. A share is below 1, or has a percent sign."""
    if isinstance(value, str) and "%" in value:
        return _expand_percent(value)
    value = _expand_count(value)
    is_whole = isinstance(value, float | Decimal) and math.isfinite(value) and value == int(value)
    return int(value) if is_whole else float(value) if isinstance(value, Decimal) else value


def _whole_as_percent(stretch: float) -> float | int | str:
    """Written as 1.0, the whole run would be read back as one step."""
    return "100%" if isinstance(stretch, float) and stretch == 1 else stretch


def _expand_duration(value: Any) -> Any:
    if isinstance(value, str) and re.fullmatch(
        f"(?:{_DURATION_PART} ?){{1,4}}", text := value.strip().lower()
    ):
        return sum(float(amount) * _SECONDS[unit] for amount, unit in re.findall(_DURATION_PART, text))
    return _not_a_boolean(value)


def _expand_size(value: Any) -> Any:
    return int(TypeAdapter(ByteSize).validate_python(value)) if isinstance(value, str) else value


def _lower(value: Any) -> Any:
    return value.strip().lower() if isinstance(value, str) else value


def _number_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _count_schema(minimum: int) -> WithJsonSchema:
    return WithJsonSchema(
        {"anyOf": [{"type": "integer", "minimum": minimum}, {"type": "string", "pattern": _COUNT}]}
    )


AnyCase = BeforeValidator(_lower)
Auto = Annotated[Literal["auto"], AnyCase]
All = Annotated[Literal["all"], AnyCase]
Whole = Annotated[
    int,
    Field(ge=0, le=MAX_COUNT),
    BeforeValidator(_expand_count),
    expect("a whole number, 0 or more"),
    _count_schema(0),
]
Count = Annotated[
    int,
    Field(ge=1, le=MAX_COUNT),
    BeforeValidator(_expand_count),
    expect("a whole number above 0, such as 500 or 20M"),
    _count_schema(1),
]
Interval = Annotated[Count | Auto, expect('a whole number above 0, or "auto"')]
Number = Annotated[
    float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_a_boolean), expect("a number, 0 or more")
]
Share = Annotated[
    float,
    Field(ge=0, lt=1),
    BeforeValidator(_expand_percent, json_schema_input_type=float | str),
    expect("a number from 0 to below 1"),
]
Stretch = Annotated[
    Annotated[int, Field(strict=True, ge=0, le=MAX_COUNT)] | Annotated[float, Field(strict=True, ge=0, le=1)],
    BeforeValidator(_steps_or_share),
    expect("a number of steps, or a share such as 0.01 or 1%"),
    PlainSerializer(_whole_as_percent, when_used="json"),
    WithJsonSchema({"anyOf": [{"type": "number", "minimum": 0}, {"type": "string"}]}),
]
Duration = Annotated[
    float,
    Field(gt=0, allow_inf_nan=False),
    BeforeValidator(_expand_duration, json_schema_input_type=float | str),
    expect("seconds, or a time such as 90m, 12h or 2d"),
]
Size = Annotated[
    int,
    Field(ge=2**20, le=MAX_SIZE),
    BeforeValidator(_expand_size, json_schema_input_type=int | str),
    expect("a size such as 8GB or 500MiB"),
]
Text = Annotated[
    str,
    StringConstraints(min_length=1, max_length=4096, pattern=r"^[^\x00]*$"),
    BeforeValidator(_number_as_text),
    expect("text"),
]
Name = Annotated[
    str,
    StringConstraints(min_length=1, max_length=MAX_NAME_LENGTH, pattern=r"^[^\x00]*$"),
    BeforeValidator(_number_as_text),
    expect(f"text of 1 to {MAX_NAME_LENGTH} characters"),
    Names.NOTHING,
]
PlainText = Annotated[Text, Names.NOTHING]
MAX_TAGS = 50
Tags = Annotated[list[Name], Field(max_length=MAX_TAGS)]
