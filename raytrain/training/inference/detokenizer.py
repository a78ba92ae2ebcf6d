"""Turns generated ids into text, in whole characters, though a token may hold only a part of one."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from tokenizers import Tokenizer

from raytrain.data.tokenizers.store import spell_out_added_tokens

REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
CONTEXT_IDS = 16  # Earlier ids are decoded too, because some tokenizers drop a space at the start of a text.


class Detokenizer:
    """The text that follows a prompt. A character that the ids leave unfinished is never given out."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], *, keeps_special_tokens: bool = False
    ) -> None:
        spell_out_added_tokens(tokenizer)  # An earlier release stored its tokenizers without that.
        self._tokenizer = tokenizer
        byte_ids = {byte: tokenizer.token_to_id(f"<0x{byte:02X}>") for byte in range(256)}
        self._id_of_byte = {byte: token for byte, token in byte_ids.items() if token is not None}
        self._byte_of_id = {token: byte for byte, token in self._id_of_byte.items()}
        added = tokenizer.get_added_tokens_decoder()
        self._special_ids = {
            token for token, entry in added.items() if entry.special and not keeps_special_tokens
        }
        self._go_on_from([token for token in prompt if token not in self._special_ids])

    def _go_on_from(self, ids: list[int]) -> None:
        self._ids = ids[-CONTEXT_IDS:]
        self._given_chars = len(self._decode())

    def step(self, token: int) -> str:
        """Returns the characters that this token completes."""
        if token in self._special_ids:
            return ""
        self._ids.append(token)
        text = self._decode()
        new_text = text.removesuffix(REPLACEMENT)[self._given_chars :]
        if text.endswith(REPLACEMENT):
            self._given_chars += len(new_text)
        else:
            self._go_on_from(self._ids)
        return new_text

    def text_of(self, tokens: Iterable[int]) -> str:
        return "".join(map(self.step, tokens))

    def _decode(self) -> str:
        """Byte fallback replaces a whole run of bytes if one is invalid, so each run is made valid first."""
        ids: list[int] = []
        for is_bytes, run in groupby(self._ids, key=self._byte_of_id.__contains__):
            tokens = list(run)
            ids += self._valid_utf8(tokens) if is_bytes else tokens
        return str(self._tokenizer.decode(ids, skip_special_tokens=False))

    def _valid_utf8(self, byte_ids: Iterable[int]) -> list[int]:
        text = bytes(self._byte_of_id[token] for token in byte_ids).decode(errors="replace")
        if not set(REPLACEMENT.encode()) <= self._id_of_byte.keys():
            text = text.replace(REPLACEMENT, "")
        return [self._id_of_byte[byte] for byte in text.encode()]
