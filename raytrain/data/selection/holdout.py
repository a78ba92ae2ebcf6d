"""Chooses the held-out share by content, so that copies fall on one side wherever they stand."""

import math
from typing import Any

import numpy as np

from raytrain.data.selection.rules import TO_THE_END, Exceptions, Shares, Span
from raytrain.data.selection.sections import Section
from raytrain.data.sources.pieces import Content, Side, cut_near

# Lengths are in characters, or in ids for tokenized data.
MAX_WHOLE_LENGTH = 2**14  # A longer document gives up stripes, or one draw would decide too much.
STRIPE_LENGTH = 2048
_WINDOW_DOUBLINGS = 5  # A stripe begins where the 32 characters that follow have a low hash.
_MULTIPLIERS = np.array([0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D, 0x27D4EB2F, 0x165667B1], np.uint32)


class Holdout:
    def __init__(self, shares: Shares, exceptions: Exceptions) -> None:
        self._shares = shares
        self._exceptions = exceptions

    def spans(self, section: Section) -> tuple[Span, ...]:
        if not self._shares.total:
            return ()
        identity = section.identity
        if identity in self._exceptions:
            return self._exceptions[identity]
        if is_held_out_whole(section):
            return whole_spans(identity, self._shares)
        return _stripes(section.content, self._shares)


def is_held_out_whole(section: Section) -> bool:
    return bool(section.pieces[0].example) or (section.is_whole and len(section.content) <= MAX_WHOLE_LENGTH)


def whole_spans(identity: int, shares: Shares) -> tuple[Span, ...]:
    draw = identity / 2**64
    if draw >= shares.total:
        return ()
    return (Span(0, TO_THE_END, Side.VALIDATION if draw < shares.validation else Side.TEST),)


def _stripes(content: Content, shares: Shares) -> tuple[Span, ...]:
    """Their starts depend only on the text that is there, so a long passage has the same in each copy."""
    # Stripes may overlap, so it takes a few more of them than the share's part of the text would hold.
    starts_per_character = -math.log(1 - shares.total) / STRIPE_LENGTH
    limit = int(starts_per_character * 2**32)
    hashes = _window_hashes(content)
    spans: list[Span] = []
    for anchor in np.flatnonzero(hashes < limit).tolist():
        start = max(cut_near(content, anchor), spans[-1].end if spans else 0)
        end = min(len(content), cut_near(content, anchor + STRIPE_LENGTH))
        is_validation = hashes[anchor] < limit * shares.validation / shares.total
        side = Side.VALIDATION if is_validation else Side.TEST
        if spans and spans[-1].end == start and spans[-1].side is side:
            start = spans.pop().start
        if start < end:
            spans.append(Span(start, end, side))
    return tuple(spans)


def _window_hashes(content: Content) -> np.ndarray[Any, Any]:
    """One for each place. Each round joins two neighbouring windows into one of twice the length."""
    if isinstance(content, str):
        hashes = np.frombuffer(content.encode("utf-32-le"), "<u4")
    else:
        hashes = content.astype(np.uint32)
    hashes = hashes + np.uint32(1)  # A run of zeros would otherwise have the lowest hash of all.
    for doubling in range(_WINDOW_DOUBLINGS):
        width = 1 << doubling
        hashes = hashes[:-width] * _MULTIPLIERS[doubling] + hashes[width:]
        hashes ^= hashes >> np.uint32(15)
    mixed: np.ndarray[Any, Any] = hashes * _MULTIPLIERS[0]
    return mixed
