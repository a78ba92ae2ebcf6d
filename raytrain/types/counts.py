"""How many of a source's documents were trained on, held out and left out."""

from collections.abc import Mapping
from typing import Literal, get_args

from raytrain.utils.formatting import plural

Fate = Literal[
    "read", "trained", "held_out", "overlapping", "too_short", "too_long", "contaminated", "duplicates"
]
FATES: tuple[Fate, ...] = get_args(Fate)
_CAUSES = {
    "overlapping": "for text that is held out",
    "too_short": "as too short",
    "too_long": "as too long",
    "contaminated": "for quoting a task",
    "duplicates": "as duplicates",
}


def left_out_in(counts: Mapping[str, int]) -> str:
    """For example: `12 as too short, 40 as duplicates`. It is empty if nothing was left out."""
    return ", ".join(f"{counts[fate]:,} {cause}" for fate, cause in _CAUSES.items() if counts.get(fate))


def described(counts: Mapping[str, int], *, is_whole: bool) -> str:
    text = f"{plural(counts['read'], 'document')}{'' if is_whole else ' so far'}"
    if counts["trained"] != counts["read"]:
        text += f", of which {counts['trained']:,} trained on"
    if counts["held_out"]:
        text += f"; held out: {counts['held_out']:,}"
    left_out = left_out_in(counts)
    return f"{text}; left out: {left_out}" if left_out else text
