"""Which values of a spec its owner's group sees: numbers, choices and shared data, but no free text."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, get_args

from pydantic import BaseModel

from raytrain.spec.schema import Spec
from raytrain.spec.sections.evaluation import Evaluation
from raytrain.spec.sections.sources import BUILT_IN_TOKENIZERS
from raytrain.spec.traits import Names, traits_of

# Free text that labels a run, or says in which form its data is. All other free text is private.
_SHARED_TEXT = re.compile(
    r"name|project|tags|note|resources\.(gpu_type|workers)|model\.(config|lora)(\..*)?|(eval\.)?tasks\.name"
    r"|data\.(sources|validation|test)\.(name|column|encoding|subset|split|revision)"
    r"|(data\.tokenizer|model\.from|distill\.teacher)\.content"
)
_REFERENCES = (Names.DATA, Names.DATASET, Names.TOKENIZER, Names.MODEL, Names.BENCHMARK, Names.RUN)
# They change no number of a run, so others lose nothing if they are left out as a whole.
_LEFT_OUT = (("publish",), ("logging",), ("stop", "file"), ("train", "sample_prompt"))
_SOURCE_LISTS = ("sources", "validation", "test")


@dataclass(frozen=True)
class SpecView:
    """How one person's specs look to another."""

    is_shared: Callable[[str], bool]  # whether the viewer may know of a path, a Hub id or a run
    mask: Callable[[str], str]  # what stands in the place of a private text

    def spec(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Of a run or an evaluation, as the store has it."""
        seen: dict[str, Any] = self.value("", without_outputs(values))
        aliases = self.source_aliases(values)
        data = seen.get("data", {})
        for source in _sources_in(data):
            if source.get("name") in aliases:
                source["name"] = aliases[source["name"]]
        for stage in data.get("stages", ()):
            stage["weights"] = {aliases.get(name, name): share for name, share in stage["weights"].items()}
        return seen

    def value(self, key: str, value: Any) -> Any:
        """`key` is dotted, with or without the numbers of a list's items."""
        if isinstance(value, dict):
            return {name: self.value(f"{key}.{name}".lstrip("."), inner) for name, inner in value.items()}
        if isinstance(value, list):
            return [self.value(key, inner) for inner in value]
        if not isinstance(value, str) or not value:
            return value
        plain = _without_numbers(key)
        names = _text_keys().get(plain)
        if names in _REFERENCES:
            is_shared = self.is_shared(value)
        else:
            is_shared = plain in _choices() or bool(_SHARED_TEXT.fullmatch(plain))
        return value if is_shared else self.mask(value)

    def override(self, key: str, value: Any) -> Any:
        """As `value`, for what a user typed: a path may be relative, and a section may be in any form."""
        if holds_no_text(key) or not isinstance(value, str | list | dict):
            return value
        if not isinstance(value, str):
            return self.mask(repr(value))
        names = _text_keys().get(_without_numbers(key))
        is_path = names in _REFERENCES and names not in (Names.DATASET, Names.RUN)
        if is_path and not value.startswith(("/", "s3://", "run:")) and value not in BUILT_IN_TOKENIZERS:
            return self.mask(repr(value))
        return self.value(key, value)

    def source_aliases(self, values: Mapping[str, Any]) -> dict[str, str]:
        """A source is named after its file, so one that is private goes by its number."""
        return {
            source["name"]: f"source-{number}"
            for number, source in enumerate(_sources_in(values.get("data", {})), start=1)
            if "name" in source and "path" in source and not self.is_shared(source["path"])
        }


def without_outputs(values: Mapping[str, Any]) -> dict[str, Any]:
    kept = dict(values)
    for section, *inner in _LEFT_OUT:
        if not inner:
            kept.pop(section, None)
        elif isinstance(kept.get(section), dict):
            kept[section] = {key: value for key, value in kept[section].items() if key not in inner}
    return kept


def holds_no_text(key: str) -> bool:
    """Its value is a number or one of a few words, so it looks the same to everybody."""
    plain = _without_numbers(key)
    is_section = any(other.startswith(f"{plain}.") for other in _schema())
    is_left_out = any(plain.startswith(".".join(each)) for each in _LEFT_OUT)
    return plain in _schema() and plain not in _text_keys() and not (is_section or is_left_out)


@cache
def _choices() -> frozenset[str]:
    return frozenset(filter(holds_no_text, _schema()))


def _sources_in(data: Mapping[str, Any]) -> list[dict[str, Any]]:
    lists = (data.get(name) for name in _SOURCE_LISTS)
    return [source for each in lists if isinstance(each, list) for source in each]


def _without_numbers(key: str) -> str:
    return re.sub(r"\.\d+(?=\.|$)", "", key)


@cache
def _text_keys() -> dict[str, Names | None]:
    return {key: names for key, (takes_text, names) in _schema().items() if takes_text}


@cache
def _schema() -> dict[str, tuple[bool, Names | None]]:
    """For each key, whether it takes free text, and what that names."""
    found = {}

    def walk(annotation: Any, prefix: str) -> None:
        if isinstance(annotation, type) and issubclass(annotation, BaseModel):
            for attribute, field in annotation.model_fields.items():
                key = prefix + (field.alias or attribute)
                traits = traits_of(annotation, attribute)
                found[key] = traits.takes_text, traits.names
                walk(field.annotation, f"{key}.")
        else:
            for argument in get_args(annotation):
                walk(argument, prefix)

    walk(Spec, "")
    walk(Evaluation, "")
    return found
