"""From a task's texts to the token sequences that a model is shown."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from raytrain.data.tokenizers.store import leading_ids
from raytrain.evaluation.tasks import Item, LoadedTask

Array = np.ndarray[Any, Any]
_ITEMS_AT_ONCE = 250


class Span(NamedTuple):
    ids: list[int]
    scored: int  # the last so many are predicted
    number: int


class Tree(NamedTuple):
    """Spans in one row, with their common starts once. A token sees only those on its way from the root."""

    ids: Array
    positions: Array
    ends: Array  # of each token's descendants, which follow it
    places: Array  # of the tokens whose predictions are scored
    targets: Array
    spans: Array  # that each prediction belongs to

    @property
    def is_chain(self) -> bool:
        return bool(self.positions[-1] == len(self.ids) - 1)


@dataclass(frozen=True)
class Encoded:
    trees: list[Tree]  # longest first
    requests: Array  # of each span, numbered through all items
    tokens: Array  # that each span scores
    truncated: int
    joined_in_a_token: int  # items


def encode(task: LoadedTask, tokenizer: Tokenizer, first_id: int, positions: int, max_tree: int) -> Encoded:
    """`first_id` stands for an empty context. An item of more than `max_tree` tokens shares nothing."""
    window = min(task.context, positions)
    leading = leading_ids(tokenizer)
    trees: list[Tree] = []
    requests: list[int] = []
    tokens: list[int] = []
    truncated = 0
    joined_in_a_token = 0
    number = 0
    for divided in _divided_items(task.items, tokenizer):
        spans = []
        is_cut = False
        for request in divided:
            context, continuation = _with_a_start(request, leading, first_id)
            ids = context + continuation
            is_cut |= len(ids) > window + 1 and task.form != "corpus"
            for start in range(len(context), len(ids), window):
                end = min(start + window, len(ids))
                spans.append(Span(ids[max(0, end - window - 1) : end], end - start, len(requests)))
                requests.append(number)
                tokens.append(end - start)
            number += 1
        shared = _tree(spans) if task.form != "corpus" and len(spans) > 1 and max_tree else None
        trees += [shared] if shared and len(shared.ids) <= max_tree else [_tree([each]) for each in spans]
        truncated += is_cut
        joined_in_a_token += any(request.has_a_token_across for request in divided)
    trees.sort(key=lambda tree: -len(tree.ids))
    return Encoded(trees, np.array(requests, int), np.array(tokens, int), truncated, joined_in_a_token)


class _Divided(NamedTuple):
    """A context and its continuation, tokenized as one text."""

    ids: list[int]
    given: int  # The first so many are not scored.
    has_a_token_across: bool = False


def _divided_items(items: Sequence[Item], tokenizer: Tokenizer) -> Iterator[list[_Divided]]:
    """A space that ends a context belongs to the continuation."""
    for start in range(0, len(items), _ITEMS_AT_ONCE):
        batch = items[start : start + _ITEMS_AT_ONCE]
        requests = [request for item in batch for request in item.requests]
        texts = list(
            {text: None for context, more in requests for text in (context.rstrip(), context + more)}
        )
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        ids = {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}
        for item in batch:
            divided = [_divide(context, more, ids, tokenizer) for context, more in item.requests]
            yield _from_one_place(divided) if len({context for context, _ in item.requests}) == 1 else divided


def _divide(context: str, more: str, ids: Mapping[str, list[int]], tokenizer: Tokenizer) -> _Divided:
    """A token across the join is scored, so that the scored ones spell the whole continuation."""
    before = ids[context.rstrip()]
    whole = ids[context + more]
    if whole[: len(before)] == before and len(whole) > len(before):
        return _Divided(whole, len(before))
    offsets = tokenizer.encode(context + more, add_special_tokens=False).offsets
    given = sum(takewhile(bool, (end <= len(context.rstrip()) for _, end in offsets)))
    return _Divided(whole, min(given, len(whole) - 1), has_a_token_across=True)


def _from_one_place(choices: list[_Divided]) -> list[_Divided]:
    """If one choice pays for the end of their context, all do, or their likelihoods would not compare."""
    if not any(choice.has_a_token_across for choice in choices):
        return choices
    shared = len(
        list(takewhile(lambda ids: len(set(ids)) == 1, zip(*(each.ids for each in choices), strict=False)))
    )
    given = min(shared, *(choice.given for choice in choices))
    return [choice._replace(given=given) for choice in choices]


def _with_a_start(request: _Divided, leading: list[int], first_id: int) -> tuple[list[int], list[int]]:
    before = request.ids[: request.given]
    after = request.ids[request.given :]
    if not before:
        has_its_own = after[:1] == [first_id] and len(after) > 1
        return [first_id], after[1:] if has_its_own else after
    return before if before[: len(leading)] == leading else leading + before, after


def _tree(spans: Sequence[Span]) -> Tree:
    ids, positions, ends, places, targets, numbers = (list[int]() for _ in range(6))
    path = list[int]()
    previous = list[int]()
    for span in sorted(spans):
        inputs = span.ids[:-1]
        common = sum(takewhile(bool, map(eq, previous, inputs)))
        del path[common:]
        path += range(len(ids), len(ids) + len(inputs) - common)
        ids += inputs[common:]
        positions += range(common, len(inputs))
        ends += [0] * (len(inputs) - common)
        for place in path:
            ends[place] = max(ends[place], path[-1] + 1)
        places += path[-span.scored :]
        targets += span.ids[-span.scored :]
        numbers += [span.number] * span.scored
        previous = inputs
    return Tree(*(np.array(each, np.int32) for each in (ids, positions, ends, places, targets, numbers)))


def first_requests(task: LoadedTask) -> list[int]:
    """The number of each item's first request, and then that of all."""
    return [0, *accumulate(len(item.requests) for item in task.items)]
