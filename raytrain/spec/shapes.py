"""From a number of parameters to a shape."""

import math
from collections.abc import Iterator

import raytrain.spec.weights as weights
from raytrain.spec.sections.model import Model
from raytrain.spec.values import Conflict

WIDTHS = (16, 32, 48, 64, 96, *range(128, 512, 64), *range(512, 4097, 128))
DEPTH_WEIGHT = 0.2  # of a depth that is off, against a size that is off by as much
MAX_MISS = 1.25


def _usual_depth(width: int) -> float:
    """nanochat's 64 of width for each block. Narrow models are deeper, as the presets are."""
    return max(width / 64, min(width / 32, 4), 1)


def _candidates(model: Model) -> Iterator[Model]:
    for width in WIDTHS:
        usual = _usual_depth(width)
        for layers in range(max(1, round(0.75 * usual)), round(1.33 * usual) + 1):
            candidate = model.model_copy(update={"layers": layers, "hidden": width})
            candidate.complete_shape()
            yield candidate


def take_nearest(model: Model, vocab: int | None, seq_len: int | None) -> None:
    """Without a vocabulary or a length, each shape is counted with its own default."""
    wanted = model.parameters or 1

    def size(shape: Model) -> int:
        rows = shape.padded(vocab) if vocab else shape.rows
        return weights.in_all(shape, rows, seq_len or shape.defaults.seq_len)

    def misfit(shape: Model) -> float:
        depth = abs(math.log(shape.layers / _usual_depth(shape.hidden)))
        return abs(math.log(size(shape) / wanted)) + DEPTH_WEIGHT * depth

    best = min(_candidates(model), key=misfit)
    if not 1 / MAX_MISS <= size(best) / wanted <= MAX_MISS:
        raise Conflict(
            "parameters", f"the nearest shape has {size(best):,}: give model.layers and model.hidden instead"
        )
    model.layers = best.layers
    model.hidden = best.hidden
    model.parameters = None
