"""Documents as ids: those that the tokenizer gives the whole text at inference, and one end token."""

import json
import os
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np
from tokenizers import Tokenizer

from raytrain.data.sources.notes import Note, quoted
from raytrain.data.sources.pieces import CONTEXT_CHARS, Piece
from raytrain.data.tokenizers.store import END_OF_TEXT, StoredTokenizer, bytes_tokenizer, leading_ids
from raytrain.data.tokenizers.words import Ids, token_sizes, tokenize_by_words, word_ends_of

BATCH_CHARS = 2**17  # the tokenizer holds about 100 bytes for each token of a batch
TEXT_OVERHEAD_CHARS = 16


@lru_cache(maxsize=2)
def encoder_of(tokenizer: StoredTokenizer) -> "TextEncoder":
    return TextEncoder(tokenizer)


class TextEncoder:
    def __init__(self, tokenizer: StoredTokenizer) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # one core for each task
        self.backend = Tokenizer.from_str(tokenizer.definition)
        self._eos_id = tokenizer.eos_id
        self.leading_ids = leading_ids(self.backend)
        self.backend.post_processor = None  # it would trim the offsets
        self._is_bytes = tokenizer.definition == bytes_tokenizer().definition
        self._word_ends = word_ends_of(tokenizer.definition)
        model = json.loads(tokenizer.definition)["model"]
        self._unknown_id = model.get("unk_id") if "unk_id" in model else self._id_of(model.get("unk_token"))
        if self._unknown_id in (self._eos_id, *self.leading_ids):  # as in GPT-2, which never needs it
            self._unknown_id = None
        self._is_lost: dict[str, bool] = {}

    @cached_property
    def _token_sizes(self) -> Ids:
        return token_sizes(self.backend)

    def _id_of(self, token: str | None) -> int | None:
        return None if token is None else self.backend.token_to_id(token)

    def token(self, number: int) -> str:
        return str(self.backend.id_to_token(number))

    def decode(self, ids: Iterable[int]) -> str:
        return str(self.backend.decode(list(ids), skip_special_tokens=False))

    def plain_ids(self, texts: list[str]) -> list[Ids]:
        if self._is_bytes:
            return list(map(self._bytes_as_ids, texts))
        if self._word_ends:
            return tokenize_by_words(texts, self._word_ends, self._in_batches, self._token_sizes)
        return [np.array(ids, np.uint32) for ids in self._in_batches(texts)]

    def piece_ids(self, pieces: Sequence[Piece], preparation: int) -> list[Ids]:
        """End to end, those of a document's pieces are the document's."""
        end = np.array([self._eos_id], np.uint32)
        leading = np.array(self.leading_ids, np.uint32)
        if preparation == 1:
            plain = zip(self.plain_ids([str(piece.content) for piece in pieces]), pieces, strict=True)
            return [np.concatenate([ids, end]) if piece.ends_document else ids for ids, piece in plain]
        contexts = [self._context(piece) for piece in pieces]
        texts = [
            f"{before}{piece.content}{after}" for piece, (before, after) in zip(pieces, contexts, strict=True)
        ]
        encoded = []
        end_text = self.token(self._eos_id)
        for piece, text, context, ids in zip(pieces, texts, contexts, self.plain_ids(texts), strict=True):
            ids = self._without_context(text, ids, *context) if any(context) else ids
            if len(leading) and piece.starts_document and not np.array_equal(ids[: len(leading)], leading):
                ids = np.concatenate([leading, ids])
            if piece.ends_document and not text.endswith(end_text):
                ids = np.concatenate([ids, end])
            encoded.append(ids)
        return encoded

    def _context(self, piece: Piece) -> tuple[str, str]:
        """The text on each side that may change a token of the piece."""
        text = str(piece.content)
        if not self._word_ends:
            return piece.before, piece.after
        return (
            "" if text[:1] == " " and piece.before[-1:].strip() else piece.before,
            "" if piece.after[:1] == " " and text[-1:].strip() else piece.after,
        )

    def _without_context(self, text: str, ids: Ids, before: str, after: str) -> Ids:
        """Both pieces at a cut look at the same window, so they agree on who gets a token across it."""
        start = 0
        end = len(text)
        head = list[int]()
        tail = list[int]()
        if before:
            start, head, _ = self._divide(text[: len(before) + CONTEXT_CHARS], len(before))
        if after:
            window = text[-len(after) - CONTEXT_CHARS :]
            cut, _, tail = self._divide(window, len(window) - len(after))
            end -= len(window) - cut
        # In a long run of one pattern, a window may be divided otherwise. No character is lost then.
        if ids[: len(head)].tolist() != head:
            text = text[start:]
            end = end - start
            head = []
            (ids,) = self.plain_ids([text])
        if ids[len(ids) - len(tail) :].tolist() != tail:
            (ids,) = self.plain_ids([text[:end]])
            tail = []
        return ids[len(head) : len(ids) - len(tail)]

    def _divide(self, window: str, cut: int) -> tuple[int, list[int], list[int]]:
        """The first place at or after `cut` that no token lies across, and the ids on each side of it."""
        encoding = self.backend.encode(window, add_special_tokens=False)
        count = 0
        for start, end in encoding.offsets:
            if start >= cut:
                break
            cut = max(cut, end)
            count = count + 1
        return cut, encoding.ids[:count], encoding.ids[count:]

    def losses(self, texts: Sequence[str], encoded: Sequence[Ids]) -> Counter[Note]:
        """What the model cannot see of the texts."""
        notes: Counter[Note] = Counter()
        if self._unknown_id is not None:
            token = self.token(self._unknown_id)
            unknown = sum(int((ids == self._unknown_id).sum()) for ids in encoded)
            written = sum(text.count(token) for text in texts) if unknown else 0
            notes[Note(f"text that the tokenizer does not know becomes {token}", "token")] = unknown - written
        if not self._word_ends:
            whole = "\0".join(texts)
            for character in sorted(filter(self._loses, {*whole, "  "} - {"\0", " "})):
                shown = "repeated spaces" if character == "  " else quoted(character)
                notes[Note(f"the tokenizer drops {shown}, or puts a space there", "place")] = whole.count(
                    character
                )
        return +notes

    def _loses(self, character: str) -> bool:
        if character not in self._is_lost:
            ids, *without = self._in_batches([f"a{character}a", "aa", "a a"])
            self._is_lost[character] = ids in without and self._unknown_id not in ids
        return self._is_lost[character]

    def _in_batches(self, texts: list[str]) -> Iterator[list[int]]:
        start = chars = 0
        for end, text in enumerate(texts, start=1):
            chars += len(text) + TEXT_OVERHEAD_CHARS
            if chars >= BATCH_CHARS or end == len(texts):
                for encoding in self.backend.encode_batch_fast(texts[start:end], add_special_tokens=False):
                    yield encoding.ids
                start = end
                chars = 0

    def _bytes_as_ids(self, text: str) -> Ids:
        # 0xFF is in no UTF-8, so it can stand for the end token.
        raw = np.frombuffer(text.encode().replace(END_OF_TEXT.encode(), b"\xff"), np.uint8)
        return np.where(raw == 0xFF, np.uint32(self._eos_id), raw)
