"""The model that learns most from some text in some time. docs/recipes.md gives the reasons."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.spec import Spec, cost, parse_spec

# As layers and width. Each has about twice the weights of the one before.
SHAPES = (
    *((1, 32), (2, 48), (2, 64), (2, 96), (3, 128), (4, 192), (4, 256), (5, 320)),
    *((6, 384), (8, 512), (10, 640), (12, 768), (16, 1024), (20, 1280), (24, 1536)),
)
TOKENS_PER_WEIGHT = 10
MAX_EPOCHS = 4
MAX_WEIGHTS_PER_TOKEN = 2  # of the text. A larger model only memorises it.
MIN_SECONDS = 5


@dataclass(frozen=True)
class Size:
    layers: int
    hidden: int
    weights: int  # of the blocks and the head
    tokens_per_second: float


@dataclass(frozen=True)
class Choice:
    size: Size
    seconds: float  # It is less than was offered if more would only repeat the text.

    @property
    def tokens(self) -> int:
        return round(self.size.tokens_per_second * self.seconds)


def values_for(sources: Sequence[str], layers: int, hidden: int, seconds: float) -> dict[str, Any]:
    return {
        "recipe": "tuned",
        "model": {"layers": layers, "hidden": hidden},
        "data": {"sources": list(sources)},
        "train": {"time": seconds},
    }


def sizes_of(sources: Sequence[str], seconds: float, speed_of: Callable[[Spec], float | None]) -> list[Size]:
    """`speed_of` gives tokens in a second, or None for a model that does not fit."""
    sizes = []
    for layers, hidden in SHAPES:
        spec = parse_spec(values_for(sources, layers, hidden, seconds))
        speed = speed_of(spec)
        if speed is None:
            break
        weights = cost.non_embedding_parameters(spec) + cost.vocabulary(spec) * hidden
        sizes.append(Size(layers, hidden, weights, speed))
    return sizes


def choose(sizes: Sequence[Size], seconds: float, text_tokens: int) -> Choice:
    """With text to spare, the size that gets the best number of tokens for each weight.

    With little text, the largest that has time for all the passes that are of use, if that is larger.
    """
    useful_tokens = MAX_EPOCHS * text_tokens
    allowed = [size for size in sizes if size.weights <= MAX_WEIGHTS_PER_TOKEN * text_tokens] or [sizes[0]]

    def misfit(size: Size) -> float:
        return abs(math.log(size.tokens_per_second * seconds / size.weights / TOKENS_PER_WEIGHT))

    finishing = [size for size in allowed if size.tokens_per_second * seconds >= useful_tokens]
    size = max([min(allowed, key=misfit), *finishing], key=lambda size: size.weights)
    useful_seconds = max(MIN_SECONDS, math.ceil(useful_tokens / size.tokens_per_second))
    return Choice(size, min(seconds, useful_seconds))
