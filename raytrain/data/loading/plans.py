"""A run's data, pinned: the cache entries that it reads, and how much of each."""

from dataclasses import dataclass

import msgspec

from raytrain.data.loading.mixture import Mixture
from raytrain.data.loading.order import ORDER_VERSION, SourceOrder
from raytrain.spec import Spec

LOOKAHEAD_SAMPLES = 1024
LOOKAHEAD_TOKENS = 2**19
ALL_SHARDS = 10**9
MIN_VALIDATION_BYTES = 32_000  # of each source, however many there are


@dataclass(frozen=True)
class PlannedSource:
    name: str
    key: str
    recipe: str  # its id
    window_tokens: int | None
    validation_shards: int  # validation scores text from this many leading shards at most
    tokenized: bool
    examples: bool = False
    corpus: str = ""  # the same for the same text, whatever the tokenizer
    preparation: int = 1  # plans that do not say are from before there was another
    reading: str = ""  # how it is read, in words
    scored_part: str = ""  # It differs between runs that score other parts of the same text.


@dataclass(frozen=True)
class DataPlan:
    tokenizer: str | None
    eos_id: int | None
    sources: tuple[PlannedSource, ...]
    validation: tuple[PlannedSource, ...] = ()  # empty when a share is held out instead
    test: tuple[PlannedSource, ...] = ()
    base_model: str | None = None  # its id among the base models
    order_version: int = ORDER_VERSION
    stop_ids: tuple[int, ...] = ()  # that end a turn of a chat
    teacher: str | None = None  # its id among the base models

    @property
    def knows_chats(self) -> bool:
        """New weights that have seen only plain text may have a template, which came with their tokenizer."""
        return bool(self.base_model) or any(source.examples for source in self.sources)

    @classmethod
    def from_json(cls, text: str | None) -> "DataPlan":
        return msgspec.json.decode(text or "", type=cls)


@dataclass(frozen=True)
class Need:
    """An entry meets this once it has both that many tokens and that many shards, or is complete."""

    key: str
    recipe: str
    tokens: int
    shards: int


def mixture_of(spec: Spec) -> Mixture:
    sources = spec.data.sources
    stages = [(0, [1.0 if source.weight is None else source.weight for source in sources])]
    for stage in spec.data.stages:
        weights = [stage.weights.get(source.name, 0.0) for source in sources]
        stages.append(((stage.step or 0) * spec.train.batch_size, weights))
    return Mixture(stages)


def orders_of(spec: Spec, plan: DataPlan) -> list[SourceOrder]:
    return [
        SourceOrder(spec.data_seed, index, spec.train.seq_len, source.window_tokens)
        for index, source in enumerate(plan.sources)
    ]


def lookahead_steps(spec: Spec) -> int:
    """How many steps' batches are gathered at first."""
    return max(1, min(LOOKAHEAD_SAMPLES // spec.train.batch_size, LOOKAHEAD_TOKENS // spec.tokens_per_step))


def validation_bytes_each(spec: Spec, sources: int) -> int:
    whole = spec.data.validation_bytes
    return max(whole // max(1, sources), min(MIN_VALIDATION_BYTES, whole))


def needs_to_finish(spec: Spec, plan: DataPlan) -> list[Need]:
    """A run whose end is not known asks for more text as it goes, or a stream would fill the disk."""
    draws = mixture_of(spec).counts(spec.last_step * spec.train.batch_size)
    if not spec.has_a_last_step:
        pairs = zip(plan.sources, draws, strict=True)
        draws = [count if source.tokenized else min(count, 1) for source, count in pairs]
    training = [
        Need(source.key, source.recipe, order.tokens_needed(count), source.validation_shards)
        for source, order, count in zip(plan.sources, orders_of(spec, plan), draws, strict=True)
    ]
    return training + _validation_needs(plan)


def needs_to_start(spec: Spec, plan: DataPlan, step: int = 0) -> list[Need]:
    """What must be cached before the run is given a worker.

    That is its first batches, and a sequence from each source that it will draw on, so that a
    source which is too short fails the run now. Tokenized data is needed in full, so that all of
    its ids are checked against the vocabulary first.
    """
    soon = min(spec.last_step, step + lookahead_steps(spec))
    draws = mixture_of(spec).counts(soon * spec.train.batch_size)
    needs = []
    for source, order, count, whole in zip(
        plan.sources, orders_of(spec, plan), draws, needs_to_finish(spec, plan), strict=False
    ):
        tokens = max(order.tokens_needed(count), min(whole.tokens, spec.train.seq_len + 1))
        needs.append(whole if source.tokenized else Need(source.key, source.recipe, tokens, 0))
    return needs + _validation_needs(plan)


def _validation_needs(plan: DataPlan) -> list[Need]:
    return [
        Need(source.key, source.recipe, 0, source.validation_shards) for source in plan.validation + plan.test
    ]
