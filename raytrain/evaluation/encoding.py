"""From a task's texts to the token sequences that a model is shown."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from operator import eq
from typing import Any, NamedTuple

import numpy as np
from tokenizers import Tokenizer

from raytrain.data.tokenizers.store import leading_ids
from raytrain.evaluation.tasks import LoadedTask

Array = np.ndarray[Any, Any]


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


def encode(task: LoadedTask, tokenizer: Tokenizer, first_id: int, positions: int, max_tree: int) -> Encoded:
    """`first_id` stands for an empty context. An item of more than `max_tree` tokens shares nothing."""
    window, truncated = min(task.context, positions), 0
    trees, requests, tokens = list[Tree](), list[int](), list[int]()
    pairs = _token_pairs([pair for item in task.items for pair in item.requests], tokenizer, first_id)
    for item in task.items:
        spans, is_cut = [], False
        for _ in item.requests:
            number, (context, continuation) = next(pairs)
            ids = context + continuation
            is_cut |= len(ids) > window + 1 and task.form != "corpus"
            for start in range(len(context), len(ids), window):
                end = min(start + window, len(ids))
                spans.append(Span(ids[max(0, end - window - 1) : end], end - start, len(requests)))
                requests.append(number)
                tokens.append(end - start)
        shared = _tree(spans) if task.form != "corpus" and len(spans) > 1 and max_tree else None
        trees += [shared] if shared and len(shared.ids) <= max_tree else [_tree([each]) for each in spans]
        truncated += is_cut
    trees.sort(key=lambda tree: -len(tree.ids))
    return Encoded(trees, np.array(requests, int), np.array(tokens, int), truncated)


def _token_pairs(
    requests: Sequence[tuple[str, str]], tokenizer: Tokenizer, first_id: int
) -> Iterator[tuple[int, tuple[list[int], list[int]]]]:
    """The two are tokenized as one text, and a space that ends the context belongs to the continuation."""
    leading = leading_ids(tokenizer)
    for start in range(0, len(requests), 1000):
        part = requests[start : start + 1000]
        texts = list({text: None for context, more in part for text in (context.rstrip(), context + more)})
        encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        ids = {text: encoding.ids for text, encoding in zip(texts, encodings, strict=True)}
        for number, (context, more) in enumerate(part, start):
            before, whole = ids[context.rstrip()], ids[context + more]
            if len(before) >= len(whole):  # the continuation has merged into the context's last token
                before = whole[:-1]
            after = whole[len(before) :]
            if not before:
                yield number, ([first_id], after[after[:1] == [first_id] and len(after) > 1 :])
            else:
                yield number, (before if before[: len(leading)] == leading else leading + before, after)


def _tree(spans: Sequence[Span]) -> Tree:
    ids, positions, ends, places, targets, numbers = (list[int]() for _ in range(6))
    path, previous = list[int](), list[int]()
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
