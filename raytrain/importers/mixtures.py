"""Sources, their stages, and the shares that are held out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from raytrain.importers.config import ANY, NUMBERS, TEXTS, Config
from raytrain.importers.draft import SpecDraft
from raytrain.importers.text import brief
from raytrain.spec.sections.sources import MAX_HELD_OUT, MAX_SOURCES, PLACEHOLDER
from raytrain.utils.formatting import shortened

NO_DATA = f"{PLACEHOLDER}/data"
Source = tuple[tuple[str, Any], ...]  # its keys in the spec, but for the name and the weight


@dataclass
class ImportedMixture:
    sources: list[Source] = field(default_factory=list)
    weights: list[float] | None = None  # None: by size

    def shares(self) -> dict[Source, float]:
        """A source that is listed twice gets both weights."""
        shares: dict[Source, float] = {}
        for source, weight in zip(self.sources, self.weights or [1.0] * len(self.sources), strict=True):
            shares[source] = shares.get(source, 0.0) + weight
        return shares


def source(**keys: Any) -> Source:
    return tuple((name, value) for name, value in keys.items() if value is not None)


def take_texts(config: Config, key: str, to: str) -> list[str]:
    """One, a list, or the keys of a mapping."""
    given: Any = config.take(key, ANY, [], to)
    texts = config.checked(key, TEXTS, list(given) if isinstance(given, list | dict) else [given])
    if len(texts) > MAX_SOURCES:
        raise config.fault(key, f"a spec has {MAX_SOURCES:,} sources at most")
    return texts


def take_paths(config: Config, key: str, weights_key: str, to: str, **settings: Any) -> ImportedMixture:
    """Paths with a list of weights beside them, a map from path to weight, or weight and path in turn."""
    given = config.take(key, ANY, None, to)
    weights = config.take(weights_key, NUMBERS, None, to)
    if isinstance(given, list) and len(given) > 1 and re.fullmatch(r"\d[\d.eE+-]*|\.\d+", str(given[0])):
        weights = config.checked(key, NUMBERS, given[::2])
        paths = config.checked(key, TEXTS, given[1::2])
    else:
        paths = take_texts(config, key, to)
        weights = config.checked(key, NUMBERS, list(given.values())) if isinstance(given, dict) else weights
    if paths and weights and len(weights) != len(paths):
        raise config.fault(key, f"the paths ({len(paths)}) and the weights ({len(weights)}) do not pair up")
    return ImportedMixture([source(path=path, **settings) for path in paths], (paths and weights) or None)


def listed(mixture: ImportedMixture) -> list[dict[str, Any]]:
    shares = mixture.shares()
    is_weighted = mixture.weights is not None and len(shares) > 1
    return _entries(shares, is_weighted, needs_names=False)


def set_sources(draft: SpecDraft, stages: dict[int, ImportedMixture]) -> None:
    """`stages` has each mixture by the steps done when it begins. An empty one gets a placeholder."""
    for mixture in stages.values():
        if not mixture.sources:
            mixture.sources = [source(path=NO_DATA)]
            if "data.sources" not in draft.comments:
                draft.warn(f"{PLACEHOLDER}: set data.sources. The config names no data.", at="data.sources")
    first, *later = sorted(stages)
    if all(stages[step] == stages[first] for step in later):
        draft.set("data.sources", listed(stages[first]))
        return
    everything = {each: 0.0 for step in sorted(stages) for each in stages[step].sources}
    entries = _entries(everything | stages[first].shares(), is_weighted=True, needs_names=True)
    names = {each: entry["name"] for each, entry in zip(everything, entries, strict=True)}
    weights = {step: {names[each]: share for each, share in stages[step].shares().items()} for step in later}
    draft.set("data.sources", entries)
    draft.set("data.stages", [{"step": step, "weights": weights[step]} for step in later])


def _entries(shares: dict[Source, float], is_weighted: bool, needs_names: bool) -> list[dict[str, Any]]:
    parts = [str(each[0][1]).strip("/").split("/") for each in shares]
    needs_names = needs_names or len({each[-1] for each in parts}) < len(parts)
    return [
        dict(each) | ({"name": name} if needs_names else {}) | ({"weight": weight} if is_weighted else {})
        for (each, weight), name in zip(shares.items(), _names(parts), strict=True)
    ]


def _names(parts: Sequence[list[str]]) -> list[str]:
    """The part of each path that tells it from the others: Megatron's all end alike."""
    start = _shared_length(parts)
    end = _shared_length([each[::-1] for each in parts])
    names = [shortened("-".join(each[start : len(each) - end]) or each[-1] or "data", 100) for each in parts]
    return names if len(set(names)) == len(names) else [f"{name}-{i}" for i, name in enumerate(names)]


def _shared_length(parts: Sequence[list[str]]) -> int:
    return len(list(takewhile(lambda column: len(set(column)) == 1, zip(*parts, strict=False))))


def set_split(draft: SpecDraft, key: str, default: str) -> None:
    """Megatron's three proportions, which it divides by their sum."""
    config = draft.config
    given = config.take(key, ANY, default, "data.validation, data.test")
    parts = given if isinstance(given, list) else re.split(r"\s*[,/]\s*", str(given).strip())
    train, validation, test, *_ = [*config.checked(key, NUMBERS, parts), 0.0, 0.0, 0.0]
    if not train:
        raise config.fault(key, "the first of the proportions, for training, must be above 0")
    total = train + validation + test
    held_out = (validation + test) / total
    if train < validation <= test and test in (1, 100, 1000):
        draft.warn(
            f"The split {brief(given)} looks cumulative. It is divided by its sum, as the source trainer "
            f"does, which holds out {held_out:.0%} of the data. If it is cumulative, set "
            f"data.validation={(validation - train) / test:.6g} data.test={(test - validation) / test:.6g}.",
            at="data.validation",
        )
    if held_out > MAX_HELD_OUT - 1e-9:
        total *= held_out / (MAX_HELD_OUT - 1e-9)  # so that rounding stays under the limit
        if round(held_out, 9) > MAX_HELD_OUT:
            config.lose(key, f"raytrain holds out {MAX_HELD_OUT:.0%} at most, so both shares are cut")
    draft.set("data.validation", float(f"{validation / total:.10g}"))
    draft.set("data.test", float(f"{test / total:.10g}") or None)
