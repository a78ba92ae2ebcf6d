"""The merged input, and the account of what became of each of its keys."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, TypeAdapter, ValidationError

from raytrain.errors import BadInput
from raytrain.importers.reading import Pairs
from raytrain.importers.text import brief, printable
from raytrain.spec.values import MAX_COUNT, Count, Number, Share, Text, Whole, expect

T = TypeVar("T")
D = TypeVar("D")
Group = Literal["carried", "irrelevant", "unsupported"]
Path = tuple[str, ...]

_Size = Annotated[Number, Field(le=MAX_COUNT), expect(f"a number from 0 to {MAX_COUNT:,}")]
ANY: TypeAdapter[Any] = TypeAdapter(Any)
COUNT: TypeAdapter[int] = TypeAdapter(Annotated[Count, expect("a whole number above 0")])
WHOLE: TypeAdapter[int] = TypeAdapter(Whole)
INTEGER: TypeAdapter[int] = TypeAdapter(Annotated[int, expect("a whole number")])
NUMBER: TypeAdapter[float] = TypeAdapter(_Size)
SHARE: TypeAdapter[float] = TypeAdapter(Share)
FLAG: TypeAdapter[bool] = TypeAdapter(Annotated[bool, expect("true or false")])
TEXT: TypeAdapter[str] = TypeAdapter(Text)
WHOLES: TypeAdapter[list[int]] = TypeAdapter(Annotated[list[Whole], expect("a list of whole numbers")])
NUMBERS: TypeAdapter[list[float]] = TypeAdapter(Annotated[list[_Size], expect("a list of numbers")])
TEXTS: TypeAdapter[list[str]] = TypeAdapter(Annotated[list[Text], expect("a list of paths or names")])

NO_EFFECT = "switched off, or without effect"
_ABSENT = object()


@dataclass(frozen=True)
class Verdict:
    key: str  # as the input spells it
    value: str
    place: str
    group: Group
    note: str  # the key of the spec that it went to, or else the reason


@dataclass(frozen=True)
class _Leaf:
    spelling: str
    value: Any
    place: str


class Config:
    """Keys are dotted, with an index for an item of a list. A blank value counts as not given."""

    def __init__(self, documents: Iterable[Pairs], hyphens_are_underscores: bool) -> None:
        self._joins_words = hyphens_are_underscores
        self._leaves: dict[Path, list[_Leaf]] = {}
        self._places: dict[Path, str] = {}
        self._marks: dict[Path, tuple[Group, str]] = {}
        self._values: dict[str, Any] = {}
        for document in documents:
            _merge(self._values, self._plain(document, (), (), ""))

    def _plain(self, value: Any, path: Path, spelling: Path, place: str) -> Any:
        self._places[path] = place
        if isinstance(value, Pairs) and (value.pairs or not path):
            mapping = {}
            for pair in value.pairs:
                name = pair.name.replace("-", "_") if self._joins_words else pair.name
                mapping[name] = self._plain(pair.value, (*path, name), (*spelling, pair.name), pair.place)
            return mapping
        if isinstance(value, list) and _has_keys(value):
            return [
                self._plain(item, (*path, str(index)), (*spelling, str(index)), place)
                for index, item in enumerate(value)
            ]
        value = {} if isinstance(value, Pairs) else value
        self._leaves.setdefault(path, []).append(_Leaf(".".join(spelling), value, place))
        return dict(value) if isinstance(value, dict) else value

    def _find(self, path: Path) -> Any:
        value: Any = self._values
        for name in path:
            if isinstance(value, list) and name.isdecimal() and len(name) < 9 and int(name) < len(value):
                value = value[int(name)]
            elif isinstance(value, dict) and name in value:
                value = value[name]
            else:
                return _ABSENT
        return value

    def has(self, key: str) -> bool:
        path = _path(key)
        for length in range(1, len(path)):
            section = self._find(path[:length])
            wanted = list if path[length].isdecimal() else dict
            if section not in (_ABSENT, None, False, "", []) and not isinstance(section, wanted):
                raise self.fault(".".join(path[:length]), f"expected keys and values, not {brief(section)}")
        return self._find(path) not in (_ABSENT, None, "")

    def first(self, *keys: str) -> str:
        """Of the names that one setting has had, the one in use."""
        written = (key for key in keys if _path(key) in self._places)
        return next(filter(self.has, keys), None) or next(written, keys[0])

    def get(self, key: str, kind: TypeAdapter[T], default: D) -> T | D:
        return self.checked(key, kind, self._find(_path(key))) if self.has(key) else default

    def checked(self, key: str, kind: TypeAdapter[T], value: Any) -> T:
        try:
            return kind.validate_python(value)
        except ValidationError as error:
            raise self.fault(key, error.errors()[0]["msg"].removeprefix("Value error, ")) from None

    def take(self, key: str, kind: TypeAdapter[T], default: D, to: str) -> T | D:
        self._marks.setdefault(_path(key), ("carried", to))
        return self.get(key, kind, default)

    def ignore(self, key: str, why: str) -> None:
        self._marks[_path(key)] = ("irrelevant", why)

    def ignore_unless_judged(self, key: str, why: str) -> None:
        self._marks.setdefault(_path(key), ("irrelevant", why))

    def lose(self, key: str, why: str) -> None:
        self._marks[_path(key)] = ("unsupported", why)

    def is_on(self, key: str, *off: Any) -> bool:
        """For a feature that raytrain lacks. While it is off, its key is irrelevant."""
        value = self.get(key, ANY, None)
        is_quoted_off = isinstance(value, str) and value.lower() in (str(each).lower() for each in off)
        if value not in (None, {}, [], *off) and not is_quoted_off:
            return True
        self.ignore(key, NO_EFFECT)
        return False

    def lose_if_on(self, key: str, why: str, *off: Any) -> None:
        if self.is_on(key, *off):
            self.lose(key, why)

    def ignore_all(self, patterns_by_reason: Mapping[str, str]) -> None:
        """Patterns are separated by spaces, `*` stays within a name, and each covers the keys under it."""
        for why, patterns in patterns_by_reason.items():
            choices = "|".join(re.escape(each).replace(r"\*", "[^.]*") for each in patterns.split())
            matcher = re.compile(rf"(?:{choices})(?:\.|\Z)")
            for path in self._leaves:
                if matcher.match(".".join(name.replace(".", " ") for name in path)) and not self._mark(path):
                    self._marks[path] = ("irrelevant", why)

    def _mark(self, path: Path) -> tuple[Group, str] | None:
        prefixes = (path[:length] for length in range(len(path), 0, -1))
        return next((self._marks[prefix] for prefix in prefixes if prefix in self._marks), None)

    def fault(self, key: str, message: str) -> BadInput:
        place = self._places.get(_path(key))
        return BadInput(printable(f"{place}: {key}: {message}" if place else f"{key}: {message}"))

    def refusal(self, key: str, architecture: str) -> BadInput:
        return self.fault(key, f"raytrain cannot build {architecture}, so nothing was imported")

    def _is_replaced(self, path: Path) -> bool:
        return repr(self._find(path)) != repr(self._leaves[path][-1].value)

    def repetitions(self) -> list[str]:
        """A warning for each key that is given again with another value."""
        warnings = []
        for path, (*earlier, last) in self._leaves.items():
            if self._is_replaced(path):
                warnings.append(f"{last.spelling} ({last.place}) is dropped: its section is given again.")
            elif other := next((each for each in earlier if str(each.value) != str(last.value)), None):
                warnings.append(
                    f"{last.spelling} is repeated: {brief(last.value)} ({last.place}) "
                    f"replaces {brief(other.value)} ({other.place})."
                )
        return warnings

    def verdicts(self) -> list[Verdict]:
        """One for each key, however often and however it is spelled."""
        verdicts = []
        for path, (*_, leaf) in self._leaves.items():
            group, note = self._mark(path) or ("unsupported", "unknown key, so it may change the result")
            if self._is_replaced(path):
                group = "irrelevant"
                note = "replaced by a later value"
            verdicts.append(
                Verdict(printable(leaf.spelling), brief(leaf.value), leaf.place, group, printable(note))
            )
        return verdicts


def _path(key: str) -> Path:
    return tuple(key.split("."))


def _has_keys(value: Any) -> bool:
    return isinstance(value, Pairs) or (isinstance(value, list) and any(map(_has_keys, value)))


def _merge(values: dict[str, Any], later: dict[str, Any]) -> None:
    for name, value in later.items():
        if isinstance(value, dict) and isinstance(values.get(name), dict):
            _merge(values[name], value)
        else:
            values[name] = value
