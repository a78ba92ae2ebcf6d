"""What stands between an item's context and its answer."""

import re
from collections.abc import Sequence

from raytrain.data.selection.words import UNSPACED

_FULL_WIDTH_PUNCTUATION = "\u3000-\u303f\uff01-\uff65"
_TAKES_NO_SPACE = re.compile(f"[{UNSPACED}{_FULL_WIDTH_PUNCTUATION}]")
_CLOSING_PUNCTUATION = re.compile(r"[,.;:!?]+(\s|$)")


def joined(context: str, answers: Sequence[str], delimiter: str | None) -> list[str]:
    """Each answer with what joins it to the context. A delimiter that is given is taken as it is."""
    if delimiter is not None:
        return [delimiter + answer for answer in answers]
    if context.endswith(" "):
        return [answer.removeprefix(" ") for answer in answers]
    if context[-1:].isspace() or _is_unspaced(context, answers):
        return list(answers)
    return [answer if _needs_no_space(context, answer) else f" {answer}" for answer in answers]


def _is_unspaced(context: str, answers: Sequence[str]) -> bool:
    """Whether the join lies in a script without spaces. It is decided for all choices, to be fair to each."""
    if _TAKES_NO_SPACE.match(context[-1:]):
        return True
    # A number or an ASCII sign may end a Chinese context, but an English question has its space.
    last_letter = next(filter(str.isalpha, reversed(context)), None)
    is_in_that_script = last_letter is None or _TAKES_NO_SPACE.match(last_letter)
    return bool(is_in_that_script) and any(_TAKES_NO_SPACE.match(answer) for answer in answers)


def _needs_no_space(context: str, answer: str) -> bool:
    return answer.startswith(" ") or bool(context and _CLOSING_PUNCTUATION.match(answer))
