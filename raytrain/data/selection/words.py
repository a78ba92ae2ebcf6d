"""Text as hashed words and n-grams, so that case, punctuation and layout do not hide a repetition."""

import re
import string
import unicodedata
from collections.abc import Iterator
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

Hashes = np.ndarray[Any, np.dtype[np.uint64]]

# Scripts that put no space between words: Thai, Lao, Tibetan, Burmese, Khmer, Japanese and Chinese.
UNSPACED = (
    "\u0e00-\u0fff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
)
_UNSPACED_CHARACTER = re.compile(f"[{UNSPACED}]")
_OTHER_PUNCTUATION = re.compile("[\u00a1\u00ab\u00bb\u00bf\u060c\u061f\u0964\u2000-\u206f\u3000-\u303f]")
_ASCII_FOLDING = bytes.maketrans(
    (string.punctuation + string.ascii_uppercase).encode(),
    (" " * len(string.punctuation) + string.ascii_lowercase).encode(),
)
_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def words_of(text: str) -> list[bytes]:
    """In a script without spaces, each character counts as a word."""
    if not text.isascii():
        text = _OTHER_PUNCTUATION.sub(" ", unicodedata.normalize("NFKC", text).casefold())
        text = _UNSPACED_CHARACTER.sub(r" \g<0> ", text)
    return text.encode().translate(_ASCII_FOLDING).split()


def hashed(words: list[bytes]) -> Hashes:
    return np.fromiter(map(xxh3_64_intdigest, words), np.uint64, len(words))


def ngrams_up_to(longest: int, words: Hashes) -> Iterator[Hashes]:
    """The hashes of all 1-grams, then those of all 2-grams, and so on, while the words are enough."""
    ngrams = words
    for length in range(1, min(longest, len(words)) + 1):
        if length > 1:
            ngrams = ngrams[:-1] * _MULTIPLIER + words[length - 1 :]
        yield ngrams


def ngrams_of(length: int, words: Hashes) -> Hashes:
    """Fewer words than that make a single, shorter one."""
    ngrams = words
    for ngrams in ngrams_up_to(length, words):  # noqa: B007  (The last is wanted.)
        pass
    return ngrams
