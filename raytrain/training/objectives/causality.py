"""Checks that no logits of a spec's own model depend on a later token, another row or another example."""

import random
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from raytrain import custom_metrics
from raytrain.training.devices import tf32
from raytrain.training.objectives.next_token import inputs_of
from raytrain.types.token_flags import ID_BITS, STARTS_EXAMPLE

MAX_ROWS = 4
MAX_CUTS = 64  # A sequence of up to this length is cut at every position.
SKETCH_WIDTH = 32  # The logits of a position are projected onto this many numbers, to save memory.
# These are shares of the logits' size. Routing among experts and FFTs round otherwise when any token changes.
TOLERANCE_FP32 = 1e-4
TOLERANCE_16_BITS = 3e-2
CONFIRMATIONS = 3

_FUTURE_ADVICE = "Mask attention causally, pad convolutions only on the left, and pool over no later position"
_ROWS_ADVICE = (
    "Use no statistics of the batch, as BatchNorm and an expert's capacity do, "
    "and check that each layer takes the batch as its first dimension"
)
_EXAMPLES_ADVICE = (
    "Apply attention_mask in every layer that mixes positions, "
    "or let forward take only the ids, and it gets each example in a row of its own"
)


class _Trial(NamedTuple):
    changed: Tensor  # (rows, tokens): the tokens that are replaced
    watched: Tensor  # the positions whose logits must stay as they are
    cause: str
    advice: str


def find_leak(
    model: Any,
    rows: Tensor,
    packed: bool,
    autocast: Callable[[], AbstractContextManager[Any]],
    heartbeat: Callable[[], None],
) -> str | None:
    """Says what the model sees and must not. It must be a spare one, since a pass may change a model."""
    rows = rows[:MAX_ROWS].clone()
    if packed and not (rows[:, 1:-1] & STARTS_EXAMPLE).any():
        rows[:, rows.shape[1] // 2] |= STARTS_EXAMPLE
    with leaving_no_trace(rows.device), tf32(False):
        probe = _Probe(model, rows, packed, autocast, heartbeat)
        try:
            return _first_leak(probe, list(_trials(rows, packed)))
        finally:
            probe.restore()  # A factory may put the same module into every model that it builds.


def _first_leak(probe: "_Probe", trials: list[_Trial]) -> str | None:
    for mode, is_training in (("training", True), ("evaluation", False)):
        probe.model.train(is_training)
        probe.redraw_weights()
        for trial in trials:
            moved = probe.confirmed_leak(trial)
            if moved is not None:
                position = int(moved.nonzero()[0, 1])
                fact = f"in {mode} mode, the logits at position {position:,} change with {trial.cause}"
                return f"{fact}. {trial.advice}"
    return None


def _trials(rows: Tensor, packed: bool) -> Iterator[_Trial]:
    """Rows come first, so that each row can then be cut at a position of its own."""
    count = len(rows)
    length = rows.shape[1] - 1
    if count > 1:
        for row in range(count):
            is_kept = (torch.arange(count, device=rows.device) == row)[:, None].expand(count, length)
            yield _Trial(~is_kept, is_kept, "another row of the batch", _ROWS_ADVICE)
    columns = torch.arange(length, device=rows.device)
    cuts = _cuts(length)
    for start in range(0, len(cuts), count):
        row_cuts = (cuts[start : start + count] + [length] * count)[:count]
        is_later = columns >= rows.new_tensor(row_cuts)[:, None]
        yield _Trial(is_later, ~is_later, "a later token", _FUTURE_ADVICE)
    if packed:
        is_odd = ((rows[:, :-1] & STARTS_EXAMPLE) > 0).cumsum(1) % 2 == 1
        for changed in (is_odd, ~is_odd):
            yield _Trial(changed, ~changed, "another example that is packed into the row", _EXAMPLES_ADVICE)


def _cuts(length: int) -> list[int]:
    """A long sequence is cut near both ends, around the edges of blocks of the usual sizes, and at random."""
    if length <= MAX_CUTS:
        return list(range(1, length))
    cuts = {length // 2, length - 2, length - 1}
    for power in range(length.bit_length()):
        cuts |= {2**power, 2**power + 1, 3 * 2**power}
    cuts = {cut for cut in cuts if cut < length}
    others = random.Random(0).sample(range(1, length), max(0, MAX_CUTS - len(cuts)))
    return sorted(cuts.union(others))


class _WithoutDropout(TorchFunctionMode):
    """An equal seed is not enough for dropout inside an expert, whose mask has the shape of its tokens.

    Since it sees every operation, it also notes how far rounding alone could move the logits.
    """

    def __init__(self) -> None:
        super().__init__()
        self._has_16_bits = False
        self._mixes_roundings = False
        self._shapes_of_passes: list[list[torch.Size]] = []

    def __enter__(self) -> Any:
        self._shapes_of_passes.append([])
        return super().__enter__()  # type: ignore[no-untyped-call]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if args and name.startswith(("dropout", "alpha_dropout", "feature_alpha_dropout")):
            return args[0]
        result = function(*args, **(kwargs or {}))
        self._mixes_roundings |= "fft" in name or "grouped_mm" in name
        if isinstance(result, Tensor):
            self._has_16_bits |= result.dtype in (torch.bfloat16, torch.float16)
            self._shapes_of_passes[-1].append(result.shape)
        return result

    @property
    def rounds_coarsely(self) -> bool:
        """With equal shapes in every pass, an honest model rounds alike in each, even in 16 bits."""
        last_passes = self._shapes_of_passes[-2:]
        self._mixes_roundings |= any(shapes != last_passes[0] for shapes in last_passes)
        self._shapes_of_passes = last_passes
        return self._has_16_bits and self._mixes_roundings


class _Probe:
    def __init__(
        self,
        model: Any,
        rows: Tensor,
        packed: bool,
        autocast: Callable[[], AbstractContextManager[Any]],
        heartbeat: Callable[[], None],
    ) -> None:
        self.model = model
        self._rows = rows
        self._packed = packed
        self._autocast = autocast
        self._heartbeat = heartbeat
        self._generator = torch.Generator().manual_seed(0)
        self._vocab = model.config.vocab_size
        self._projection = torch.randn(self._vocab, SKETCH_WIDTH, generator=self._generator).to(rows.device)
        self._first_weights: list[tuple[Tensor, Tensor]] = []
        self._first_buffers: list[tuple[Tensor, Tensor]] = []
        self._without_dropout: _WithoutDropout | None = None

        # The first pass also gives lazy modules their weights.
        self._needs_autocast = False
        try:
            self._sketch(rows)
        except RuntimeError:  # Some kernels, and weights that are held in 16 bits, do not work in fp32.
            self._needs_autocast = True
            self._sketch(rows)
        self._first_weights = [(each, each.detach().to("cpu", copy=True)) for each in model.parameters()]
        self._first_buffers = [(each, each.clone()) for each in model.buffers()]

    def restore(self) -> None:
        for tensor, first in (*self._first_weights, *self._first_buffers):
            tensor.data.copy_(first)

    def redraw_weights(self) -> None:
        """Adds noise, because a layer that starts at or near zero would hide a leak until it has trained."""
        for weight, first in self._first_weights:
            if not first.is_floating_point() or not first.numel():
                continue
            noise = torch.randn(first.shape, generator=self._generator)
            if first.squeeze().ndim > 1:
                noise *= 0.5 * first[0].numel() ** -0.5
            else:  # A scale or a rate keeps its sign, since the model may take its logarithm.
                noise = (0.1 + 0.2 * noise.abs()) * torch.where(first < 0, -1, 1)
            weight.data.copy_(first + noise)
        self._before = self._sketch(self._rows)
        # What differs between two equal passes is noise, as from a generator of the model's own.
        self._noise = float(self._distance(self._sketch(self._rows)).max())

    def confirmed_leak(self, trial: _Trial) -> Tensor | None:
        """Returns the watched positions that move. A near tie in a router does not last with new weights."""
        if not self._moved(trial).any():
            return None
        if self._without_dropout is None:
            self._without_dropout = _WithoutDropout()
        moved = trial.watched
        for _ in range(CONFIRMATIONS):
            self.redraw_weights()
            # In 16 bits some tie breaks otherwise in most passes, so the same position must move each time.
            moved = self._moved(trial) & (moved if self._rounds_coarsely else trial.watched)
            if not moved.any():
                return None
        return moved

    @property
    def _rounds_coarsely(self) -> bool:
        return self._without_dropout is not None and self._without_dropout.rounds_coarsely

    def _moved(self, trial: _Trial) -> Tensor:
        rows = self._rows.clone()
        inputs = rows[:, :-1]
        shifts = torch.randint(1, self._vocab, inputs.shape, generator=self._generator).to(rows.device)
        others = (inputs & ~ID_BITS) | ((inputs & ID_BITS) + shifts) % self._vocab
        inputs.copy_(others.where(trial.changed, inputs))
        distance = self._distance(self._sketch(rows))
        tolerance = TOLERANCE_16_BITS if self._rounds_coarsely else TOLERANCE_FP32
        return trial.watched & (distance > tolerance + 3 * self._noise)

    def _distance(self, sketch: Tensor) -> Tensor:
        size = self._before.norm(dim=-1).mean().clamp(min=1e-30)
        distance: Tensor = (sketch - self._before).norm(dim=-1) / size
        return distance

    @torch.no_grad()
    def _sketch(self, rows: Tensor) -> Tensor:
        """Every pass starts from the same buffers and draws the same random numbers."""
        self._heartbeat()
        for buffer, first in self._first_buffers:
            if buffer.shape == first.shape:
                buffer.data.copy_(first)
        # A function mode turns torch's fused inference kernels off, and validation does use those.
        function_mode = self._without_dropout if self.model.training else None
        with (
            _forked_random_state(rows.device),
            self._autocast() if self._needs_autocast else nullcontext(),
            function_mode or nullcontext(),
        ):
            logits = self.model(**inputs_of(rows, self._packed)).logits.float()
        # A model may rule tokens out with a huge negative logit, which would drown all the others.
        sketch: Tensor = logits.where(logits.abs() < 1e4, 0) @ self._projection
        return sketch


@contextmanager
def _forked_random_state(device: torch.device) -> Iterator[None]:
    python_state = random.getstate()
    numpy_state = np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


@contextmanager
def leaving_no_trace(device: torch.device) -> Iterator[None]:
    with _forked_random_state(device), custom_metrics.discarded():
        yield
