"""Whether a run's tokens are ready, and whether they can be trained on."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

from raytrain.data.cache.token_cache import TokenCache
from raytrain.data.loading.loader import Layout
from raytrain.data.loading.order import UNBOUNDED, samples_in
from raytrain.data.loading.plans import (
    DataPlan,
    Need,
    PlannedSource,
    mixture_of,
    needs_to_start,
    validation_bytes_each,
)
from raytrain.data.sources.notes import columns_in
from raytrain.errors import DataError
from raytrain.spec import Spec
from raytrain.spec.sections.sources import BYTES_PER_TOKEN
from raytrain.types.counts import left_out_in
from raytrain.types.previews import LOSS_BEGINS, LOSS_ENDS

MAX_QUIET_EPOCHS = 4
MAX_DESCRIBED = 20  # sources, in a run's log


@dataclass(frozen=True)
class Progress:
    ready: bool
    tokens: int
    trouble: str | None

    def __str__(self) -> str:
        return self.trouble or f"tokenizing: {self.tokens:,} tokens are ready"


def progress_towards(cache: TokenCache, needs: list[Need]) -> Progress:
    layouts = [cache.layout(need.key, need.tokens, need.shards) for need in needs]
    return Progress(
        ready=all(
            layout.meets(need.tokens, need.shards) for layout, need in zip(layouts, needs, strict=True)
        ),
        tokens=sum(shard.train_tokens for layout in layouts for shard in layout.shards),
        trouble=next(filter(None, (cache.trouble(need.key) for need in needs)), None),
    )


def whole(needs: list[Need], most_tokens: int | None = None) -> list[Need]:
    return [Need(need.key, need.recipe, most_tokens or UNBOUNDED, need.shards) for need in needs]


def samples_of_sources(layout_of: Callable[[str], Layout], spec: Spec, plan: DataPlan) -> list[int]:
    """The sequences in one epoch of each."""
    counts = []
    for source in plan.sources:
        layout = layout_of(source.key)
        if not layout.complete:
            raise DataError(f"{source.name} has more tokens than your limit: give train.tokens, not epochs")
        counts.append(samples_in(sum(shard.train_tokens for shard in layout.shards), spec.train.seq_len))
    return counts


def check_trainable(layout_of: Callable[[str], Layout], spec: Spec, plan: DataPlan) -> list[str]:
    """Raises what only tokenizing could show. Returns warnings."""
    seq_len = spec.train.seq_len
    warnings = []
    entries = plan.sources + plan.validation + plan.test
    draws = mixture_of(spec).counts(spec.last_step * spec.train.batch_size)
    draws += [0] * (len(entries) - len(draws))
    sources = zip(chain.from_iterable(spec.data.sections.values()), entries, strict=True)
    held_out = 0
    for (source, planned), drawn in zip(sources, draws, strict=True):
        layout = layout_of(planned.key)
        tokens = sum(shard.train_tokens for shard in layout.shards)
        held_out += sum(shard.validation_tokens for shard in layout.shards)
        max_id = max((shard.max_id for shard in layout.shards), default=0)
        if max_id >= (spec.model.vocab or 0):
            raise DataError(
                f"{source.location} holds the id {max_id:,}, beyond the model's vocabulary of "
                f"{spec.model.vocab:,}: check data.tokenizer, or raise model.vocab"
            )
        counted = layout.warnings(source.name, seq_len)
        warnings += counted
        if not layout.complete:
            continue
        if planned.examples and tokens <= seq_len and counted:
            raise DataError(f"{source.location}: no answer is left to train on. {'. '.join(counted)}")
        if tokens <= seq_len and left_out_in(layout.counts):
            raise DataError(
                f"{source.location}: too little is left to train on: {tokens:,} tokens, which is shorter "
                f"than one sequence of train.seq_len = {seq_len:,}. It has {layout.counts_in_words}"
            )
        if not tokens:
            raise DataError(f"{source.location}: the source is empty")
        if drawn and tokens <= seq_len:
            raise DataError(
                f"{source.location} is shorter than one sequence: it has {tokens:,} training tokens, and "
                f"train.seq_len = {seq_len:,} needs {seq_len + 1:,}. Add data, or lower train.seq_len"
            )
        if (
            drawn
            and spec.has_a_last_step
            and not spec.train.epochs
            and (epochs := drawn / samples_in(tokens, seq_len)) > MAX_QUIET_EPOCHS
        ):
            warnings.append(repeat_warning(source.name, epochs))
    if spec.data.held_out_share and not held_out:
        warnings.append(
            "the data is too short or too repetitive to hold any out, so there is no validation loss"
        )
    return warnings


def validation_tokens(layout_of: Callable[[str], Layout], spec: Spec, plan: DataPlan) -> int:
    """About how many a validation scores. Once the run can start, caching more does not change it."""
    sources = plan.validation or plan.sources
    room = validation_bytes_each(spec, len(sources))
    if spec.data.tokenizer != "bytes":
        room //= BYTES_PER_TOKEN
    needs = {need.key: need for need in needs_to_start(spec, plan)}
    tokens = 0
    for source in sources:
        shards = layout_of(source.key).shards
        leading = shards[: source.validation_shards]
        is_all_there = sum(shard.train_tokens for shard in shards) < needs[source.key].tokens
        if plan.validation:
            tokens += min(room, sum(shard.train_tokens for shard in leading))
        elif is_all_there or not source.validation_shards:
            tokens += min(room, sum(shard.validation_tokens for shard in leading))
        else:
            tokens += room
    if spec.train.eval_batches:
        return min(tokens, spec.train.eval_batches * spec.tokens_per_step)
    return tokens


def descriptions(layout_of: Callable[[str], Layout], plan: DataPlan) -> Iterator[str]:
    """For a run's log: how its sources are read, and how each begins."""
    for source in (*plan.sources, *plan.validation, *plan.test)[:MAX_DESCRIBED]:
        layout = layout_of(source.key)
        if source.reading:
            yield f"{source.name} is {reading_of(source, layout)}"
        if layout.counts:
            yield f"{source.name} has {layout.counts_in_words}"
        if layout.shards and (opening := layout.shards[0].report.opening):
            one_line = opening.replace("\n", "\\n")
            yield f"{source.name} begins, with a loss on {LOSS_BEGINS}this{LOSS_ENDS}: {one_line}"


def reading_of(source: PlannedSource, layout: Layout) -> str:
    columns = "; ".join(columns_in(layout.notes))
    return (
        f"{source.reading}, from the column{'s' * (',' in columns)} {columns}" if columns else source.reading
    )


def repeat_warning(name: str, epochs: float) -> str:
    return (
        f"{name} is repeated {epochs:,.1f} times; past {MAX_QUIET_EPOCHS}, a model gains little and memorises"
    )
