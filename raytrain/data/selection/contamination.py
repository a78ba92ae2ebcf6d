"""Finds the items of a task in other text, by the n-grams of their words."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from raytrain.data.selection.words import Hashes, hashed, ngrams_of, ngrams_up_to, words_of
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.spec.sections.evaluation import Task

ItemText = tuple[str, str]  # an item's context, and its right answer
TaskReader = Callable[[Task, AccessPolicy | None], list[ItemText]]

NGRAM_WORDS = 13  # as in the report on GPT-3
MIN_ITEM_WORDS = 3  # A shorter item would be found anywhere.
MIN_QUESTION_WORDS = 6  # A question of this length counts even without its answer.
MAX_SHARING_ITEMS = 10  # An n-gram that more items have belongs to the task's instructions.
_LABELS = re.compile(r"\A\s*\w{1,12}\s*:|\n\w{1,12}\s*:\s*\Z")  # such as "Question:" and "Answer:"
_FILTER_BITS = np.uint64(24)
_BETWEEN_TEXTS = b" "  # No word is a space, so no item's n-gram lies across it.


class ItemIndex:
    def __init__(self, items: Sequence[ItemText]) -> None:
        distinct = {item: number for number, item in enumerate(dict.fromkeys(items))}
        self._distinct_of = np.array([distinct[item] for item in items], np.int64)
        self._lengths: set[int] = set()
        of_each = [self._ngrams_of(*item) for item in distinct]
        ngrams = np.concatenate([np.empty(0, np.uint64), *of_each])
        owners = np.repeat(np.arange(len(of_each)), [len(each) for each in of_each])
        _, which, counts = np.unique(ngrams, return_inverse=True, return_counts=True)
        is_telling = counts[which] <= MAX_SHARING_ITEMS
        order = np.argsort(ngrams[is_telling])
        self._ngrams: Hashes = ngrams[is_telling][order]
        self._owners = owners[is_telling][order]
        # Nearly all of a corpus's n-grams are in no item, and this table shows that faster than a search.
        self._may_hold = np.zeros(2 ** int(_FILTER_BITS), bool)
        self._may_hold[_filter_places(self._ngrams)] = True

    def _ngrams_of(self, context: str, answer: str) -> Hashes:
        context = _LABELS.sub(" ", context)
        question = words_of(context)
        whole = words_of(context + answer)
        texts = [whole] if len(whole) >= MIN_ITEM_WORDS else []
        if MIN_QUESTION_WORDS <= len(question) < NGRAM_WORDS:
            texts.append(question)
        self._lengths.update(min(NGRAM_WORDS, len(words)) for words in texts)
        ngrams = [ngrams_of(NGRAM_WORDS, hashed(words)) for words in texts]
        return np.unique(np.concatenate([np.empty(0, np.uint64), *ngrams]))

    def quote_an_item(self, texts: Sequence[str]) -> list[bool]:
        """For each text, whether it does."""
        words, starts = _words_end_to_end(texts)
        quotes = np.zeros(len(texts), bool)
        for places, _ in self._matches(words):
            quotes[np.searchsorted(starts, places, side="right") - 1] = True
        return list(quotes.tolist())

    def items_in(self, texts: Sequence[str]) -> set[int]:
        """The numbers of the items that any of the texts quotes."""
        words, _ = _words_end_to_end(texts)
        found = [np.empty(0, np.uint64), *(ngrams for _, ngrams in self._matches(words))]
        if len(found) == 1:
            return set()
        owners = self._owners[np.isin(self._ngrams, np.concatenate(found))]
        return set(np.flatnonzero(np.isin(self._distinct_of, owners)).tolist())

    def _matches(self, words: Hashes) -> Iterator[tuple[np.ndarray[Any, Any], Hashes]]:
        """For each length that has any: the places among the words, and the n-grams that begin there."""
        for length, ngrams in enumerate(ngrams_up_to(max(self._lengths, default=0), words), start=1):
            if length not in self._lengths:
                continue
            places = np.flatnonzero(self._may_hold[_filter_places(ngrams)])
            nearest = np.searchsorted(self._ngrams, ngrams[places]).clip(max=len(self._ngrams) - 1)
            places = places[self._ngrams[nearest] == ngrams[places]]
            if len(places):
                yield places, ngrams[places]


def _filter_places(ngrams: Hashes) -> Hashes:
    return ngrams >> (np.uint64(64) - _FILTER_BITS)


def _words_end_to_end(texts: Sequence[str]) -> tuple[Hashes, list[int]]:
    """All their words, and the place at which each text's begin."""
    words: list[bytes] = []
    starts = []
    for text in texts:
        starts.append(len(words))
        words += words_of(text)
        words.append(_BETWEEN_TEXTS)
    return hashed(words), starts
