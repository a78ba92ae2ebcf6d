"""Tells which documents repeat an earlier one. What was seen is kept on disk, so memory stays bounded."""

import json
import sqlite3
from collections.abc import Sequence

import numpy as np
from xxhash import xxh3_64_intdigest

from raytrain.data.selection.sections import Section
from raytrain.data.selection.words import hashed, ngrams_of, words_of

# FineWeb's settings. Two documents that share 80% of their 5-grams meet in a band with a chance of 92%.
SHINGLE_WORDS = 5
BANDS = 14
ROWS_PER_BAND = 8
CACHE_KIB = 32 * 1024
_MAX_SHINGLES_AT_ONCE = 2**14  # MinHash holds a table of them by its permutations.


class DuplicateFinder:
    """A document has keys, and repeats any earlier one that has one of them."""

    def __init__(self, *, near: bool) -> None:
        self._signer = _MinHashSigner() if near else None
        # A database without a name is a temporary file that goes with its connection. A build that is
        # paused goes on in another thread.
        self._db = sqlite3.connect("", check_same_thread=False)
        self._db.execute("PRAGMA journal_mode = OFF")
        self._db.execute(f"PRAGMA cache_size = -{CACHE_KIB}")
        self._db.execute("CREATE TABLE seen (key INTEGER PRIMARY KEY)")

    def close(self) -> None:
        self._db.close()

    def are_repeats(self, sections: Sequence[Section]) -> list[bool]:
        """Also remembers them. SQLite is asked once for them all, since each call gives up the GIL."""
        keys_of_each = [self._keys_of(section) for section in sections]
        asked = json.dumps(sorted(key for keys in keys_of_each for key in keys))
        sql = "SELECT json_group_array(value) FROM json_each(?) WHERE value IN seen"
        seen = set(json.loads(self._db.execute(sql, [asked]).fetchone()[0]))
        self._db.execute("INSERT OR IGNORE INTO seen SELECT value FROM json_each(?)", [asked])
        repeats = []
        for keys in keys_of_each:
            repeats.append(not seen.isdisjoint(keys))
            seen.update(keys)
        return repeats

    def _keys_of(self, section: Section) -> list[int]:
        content = section.content
        if not isinstance(content, str):
            return [_key_of(content.astype("<u4").tobytes())]
        words = words_of(content) if self._signer else []
        if self._signer and words:
            return self._signer.bands(words)
        example = section.pieces[0].example
        if example:
            content = "".join(repr([side.messages, side.first_answer, side.tools]) for side in example.sides)
        return [_key_of(content.encode())]


def _key_of(content: bytes, seed: int = 0) -> int:
    """SQLite's integers have a sign."""
    return xxh3_64_intdigest(content, seed) - 2**63


class _MinHashSigner:
    def __init__(self) -> None:
        from datasketch import MinHash  # It loads SciPy, which nothing else here needs.

        # The shingles come hashed. The scheme is named so that a later default changes no run's tokens.
        self._sketch = MinHash(BANDS * ROWS_PER_BAND, seed=1, hashfunc=int, scheme="affine32")

    def bands(self, words: list[bytes]) -> list[int]:
        shingles = (ngrams_of(SHINGLE_WORDS, hashed(words)) >> np.uint64(32)).tolist()
        self._sketch.clear()
        for start in range(0, len(shingles), _MAX_SHINGLES_AT_ONCE):
            self._sketch.update_batch(shingles[start : start + _MAX_SHINGLES_AT_ONCE])
        bands = self._sketch.hashvalues.astype("<u4").reshape(BANDS, ROWS_PER_BAND)
        return [_key_of(band.tobytes(), number) for number, band in enumerate(bands)]
