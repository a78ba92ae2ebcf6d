"""Batches for one worker, gathered from memory-mapped shards."""

from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Protocol

import numpy as np

from raytrain.data.cache.shards import Ids, Shard, ShardInfo
from raytrain.data.loading.order import ORDER_VERSION, Indices
from raytrain.data.loading.plans import (
    DataPlan,
    lookahead_steps,
    mixture_of,
    orders_of,
    validation_bytes_each,
)
from raytrain.data.loading.scoring import ValidationSet, part_of, scored_set, spread_stretches, stretches_of
from raytrain.data.sources.notes import Tally, summed, warnings_of
from raytrain.errors import NewerFormat
from raytrain.spec import Spec
from raytrain.types.counts import FATES, described
from raytrain.types.token_flags import NOT_A_TARGET
from raytrain.utils.formatting import plural
from raytrain.utils.spreading import spread_order

MAX_MAPPED_SHARDS = 20_000  # Linux allows a process 65,530 mappings
MAX_LOOKAHEADS = 8
MAX_SCORED_SHARDS = 256


@dataclass(frozen=True)
class Layout:
    shards: list[ShardInfo]
    complete: bool

    def meets(self, tokens: int, shards: int) -> bool:
        have = sum(shard.train_tokens for shard in self.shards)
        return self.complete or (have >= tokens and len(self.shards) >= shards)

    @property
    def notes(self) -> Tally:
        return summed(shard.report.notes for shard in self.shards)

    @property
    def counts(self) -> dict[str, int]:
        """Of its documents, by their fate. It is empty for preparations 1 and 2, which count none."""
        if not any(shard.report.counts for shard in self.shards):
            return {}
        return {fate: sum(shard.report.counts.get(fate, 0) for shard in self.shards) for fate in FATES}

    @property
    def counts_in_words(self) -> str:
        counts = self.counts
        return described(counts, is_whole=self.complete) if counts else ""

    def warnings(self, source: str, seq_len: int) -> list[str]:
        """Counted over the shards that there are."""
        warnings = warnings_of(source, self.notes)
        cut = sum(shard.cut_examples for shard in self.shards)
        if cut:
            warnings.append(
                f"{plural(cut, 'example')} of {source} did not fit train.seq_len = {seq_len:,}: each lost "
                "its end, or was left out if that was all of its answer"
            )
        return (
            warnings if self.complete else [f"{each}, in the part that is read so far" for each in warnings]
        )


class ShardSupply(Protocol):
    def layout(self, key: str, tokens: int, shards: int) -> Layout:
        """Waits until the entry has that many tokens and shards, or is complete."""

    def shard(self, key: str, number: int, info: ShardInfo) -> Shard:
        """The shard, verified and mapped on this node."""


class _Mapped:
    """The shards in use, least recently used first."""

    def __init__(self, supply: ShardSupply) -> None:
        self.supply = supply
        self._shards: OrderedDict[tuple[str, int], Shard] = OrderedDict()

    def has(self, key: str, number: int) -> bool:
        return (key, number) in self._shards

    def get(self, key: str, number: int, info: ShardInfo) -> Shard:
        if (key, number) not in self._shards:
            self._shards[key, number] = self.supply.shard(key, number, info)
            if len(self._shards) > MAX_MAPPED_SHARDS:
                self._shards.popitem(last=False)
        self._shards.move_to_end((key, number))
        return self._shards[key, number]


class _Entry:
    """One cache entry as a single line of tokens."""

    def __init__(self, key: str, mapped: _Mapped) -> None:
        self._key = key
        self._mapped = mapped
        self._layout = Layout([], False)
        self._starts = np.zeros(1, np.int64)

    def _wait_for(self, tokens: int, shards: int) -> None:
        if not self._layout.complete and (self._starts[-1] < tokens or len(self._layout.shards) < shards):
            self._layout = self._mapped.supply.layout(self._key, tokens, shards)
            self._starts = np.cumsum([0, *(shard.train_tokens for shard in self._layout.shards)])

    def cached_tokens(self, wanted: int) -> int:
        self._wait_for(wanted, 0)
        return int(self._starts[-1])

    @property
    def all_tokens(self) -> int | None:
        return int(self._starts[-1]) if self._layout.complete else None

    @property
    def is_all_mapped(self) -> bool:
        numbers = range(len(self._layout.shards))
        return self._layout.complete and all(self._mapped.has(self._key, number) for number in numbers)

    def _shard(self, number: int) -> Shard:
        return self._mapped.get(self._key, number, self._layout.shards[number])

    def leading_shards(self, count: int) -> Iterator[Shard]:
        for number in range(count):
            self._wait_for(0, number + 1)
            if number < len(self._layout.shards):
                yield self._shard(number)

    def spread_shards(self, count: int) -> list[Shard]:
        """Of the `count` leading ones: all, or as many as a validation needs, from all over them."""
        self._wait_for(0, count)
        numbers = spread_order(min(count, len(self._layout.shards)))[:MAX_SCORED_SHARDS]
        return [self._shard(number) for number in sorted(numbers.tolist())]

    def gather(self, positions: Indices, out: Ids, rows: Indices) -> None:
        """Fill `out[rows[i]]` with the tokens from `positions[i]` on."""
        length = out.shape[1]
        order = positions.argsort()
        positions = positions[order]
        rows = rows[order]
        numbers = np.searchsorted(self._starts, positions, side="right") - 1
        inside = positions + length <= self._starts[numbers + 1]
        offsets = (positions - self._starts[numbers])[inside]
        targets = rows[inside]
        present, firsts = np.unique(numbers[inside], return_index=True)
        for number, (first, end) in zip(
            present.tolist(), pairwise([*firsts.tolist(), len(offsets)]), strict=True
        ):
            ids = self._shard(number).train.ids
            windows = np.ndarray((len(ids) - length + 1, length), ids.dtype, ids, strides=ids.strides * 2)
            out[targets[first:end]] = windows[offsets[first:end]]
        for i in np.flatnonzero(~inside):
            filled = 0
            number = int(numbers[i])
            while filled < length:
                offset = positions[i] + filled - self._starts[number]
                ids = self._shard(number).train.ids[offset : offset + length - filled]
                out[rows[i], filled : filled + len(ids)] = ids
                filled = filled + len(ids)
                number = number + 1


class DataLoader:
    """The batch of a step depends only on the data, the spec and the step."""

    def __init__(
        self, spec: Spec, plan: DataPlan, supply: ShardSupply, rank: int = 0, workers: int = 1
    ) -> None:
        if plan.order_version > ORDER_VERSION:
            raise NewerFormat("the run's order of samples", plan.order_version, ORDER_VERSION)
        self._spec = spec
        self._plan = plan
        self.eos_id = plan.eos_id
        self.stop_ids = plan.stop_ids
        self._mixture = mixture_of(spec)
        self._orders = orders_of(spec, plan)
        self._mapped = _Mapped(supply)
        self._entries = [_Entry(source.key, self._mapped) for source in plan.sources]
        size = spec.train.batch_size
        self._rows = slice(size * rank // workers, size * (rank + 1) // workers)
        self.has_examples = any(each.examples for each in (*plan.sources, *plan.validation, *plan.test))
        is_narrow = (spec.model.vocab or 2**32) <= 2**16 and not (self.has_examples or spec.data.transform)
        self._id_type = np.uint16 if is_narrow else np.uint32
        self._steps = range(0)
        self._ahead: Ids = np.empty(0)
        self._validation: list[ValidationSet] | None = None

    def batch(self, step: int) -> Ids:
        """This worker's rows of `seq_len + 1` ids for a step, counted from 1."""
        if step not in self._steps:
            # Few at first, since only those are sure to be cached. Later, more of them share each shard.
            first = lookahead_steps(self._spec)
            count = min(2 * len(self._steps), MAX_LOOKAHEADS * first) if step == self._steps.stop else 0
            self._steps = range(step, min(step + max(first, count), self._spec.last_step + 1))
            self._ahead = self._gather(self._steps)
        batch: Ids = self._ahead[step - self._steps.start].astype(np.int64)
        train = self._spec.train
        if train.samples:  # The rows past the last epoch's end carry no loss.
            rows_left = train.samples - (step - 1) * train.batch_size - self._rows.start
            batch[max(0, rows_left) :] |= NOT_A_TARGET
        return batch

    def is_at_hand(self, step: int) -> bool:
        return step in self._steps or all(entry.is_all_mapped for entry in self._entries)

    def epoch(self, step: int) -> float | None:
        """Of the source that is repeated most. One that was not read to its end has no known size."""
        train = self._spec.train
        if train.epochs and train.samples:
            return train.epochs * min(1.0, step * train.batch_size / train.samples)
        draws = self._mixture.counts(step * train.batch_size)
        sized = ((drawn, entry.all_tokens) for drawn, entry in zip(draws, self._entries, strict=True))
        return max((drawn * self._spec.train.seq_len / size for drawn, size in sized if size), default=None)

    def later_warnings(self) -> Iterator[str]:
        """A run starts before a long source is tokenized, so its first warnings may not count everything."""
        for source in self._plan.sources:
            layout = self._mapped.supply.layout(source.key, 0, 0)
            if len(layout.shards) > 1:
                yield from layout.warnings(source.name, self._spec.train.seq_len)

    def later_counts(self) -> Iterator[str]:
        """The same for what was held out and left out."""
        for source in self._plan.sources:
            layout = self._mapped.supply.layout(source.key, 0, 0)
            if source.window_tokens and len(layout.shards) > 1 and layout.counts:
                yield f"{source.name} has {layout.counts_in_words}"

    def _gather(self, steps: range) -> Ids:
        size = self._spec.train.batch_size
        seq_len = self._spec.train.seq_len
        low = self._rows.start
        width = self._rows.stop - self._rows.start
        out = np.empty((len(steps) * width, seq_len + 1), self._id_type)
        for source, first, rows in self._mixture.draws((steps.start - 1) * size, (steps.stop - 1) * size):
            entry = self._entries[source]
            samples = self._orders[source].samples(first, len(rows), entry.cached_tokens)
            step, row = np.divmod(rows, size)
            mine = (row >= low) & (row < low + width)
            entry.gather(samples[mine] * seq_len, out, step[mine] * width + row[mine] - low)
        return out.reshape(len(steps), width, seq_len + 1)

    def validation(self) -> list[ValidationSet]:
        if self._validation is None:
            self._validation = self._scored(for_test=False)
        return self._validation

    def test(self) -> list[ValidationSet]:
        return self._scored(for_test=True)

    def _scored(self, *, for_test: bool) -> list[ValidationSet]:
        spec = self._spec
        own = self._plan.test if for_test else self._plan.validation
        test_part = spec.data.test_share / (spec.data.held_out_share or 1)
        if not own and test_part == (0 if for_test else 1):
            return []
        sources = own or self._plan.sources
        sets = []
        limit = (spec.train.eval_batches or 2**40) * spec.train.batch_size
        for index, source in enumerate(sources):
            entry = _Entry(source.key, self._mapped)
            room_bytes = validation_bytes_each(spec, len(sources))
            sequences = len(range(index, limit, len(sources)))
            if source.preparation < 3:
                leading = entry.leading_shards(source.validation_shards)
                stretches = stretches_of(shard.train if own else shard.validation for shard in leading)
                chosen = stretches if own else part_of(stretches, test_part, for_test=for_test)
            else:
                shards = entry.spread_shards(source.validation_shards)
                rows = [each.train if own else each.test if for_test else each.validation for each in shards]
                chosen = spread_stretches(source, rows, room_bytes, sequences * spec.train.seq_len)
            sets.append(scored_set(source, chosen, self.eos_id, spec.train.seq_len, room_bytes, sequences))
        return [each for each in sets if each.targets]
