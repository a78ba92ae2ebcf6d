"""Whether a written answer is right. It is only ever matched as text, and never run."""

import re
import string
from collections.abc import Sequence
from decimal import Decimal

import regex

from raytrain.errors import BadInput
from raytrain.evaluation.tasks import Check, Filter

MAX_MATCH_SECONDS = 2  # for one pattern on one text
# A hyphen after a word or a digit is no sign, and a comma is in a number only between thousands.
_NUMBER = re.compile(
    r"(?:(?<![\w)])[-\N{MINUS SIGN}]\$?)?(?:(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|(?<![\w.])\.\d+)"
)


def last_number(text: str) -> str | None:
    numbers = _NUMBER.findall(text)
    return re.sub("[,$]", "", numbers[-1]).replace("\N{MINUS SIGN}", "-") if numbers else None


def judge(check: Check, written: str, answers: Sequence[str]) -> tuple[str | None, bool]:
    """Returns what is taken from the text, if anything, and whether that is one of the answers."""
    try:
        taken = _taken(check, written)
        if taken is None:
            return None, False
        return taken, _comparable(check, taken) in [_comparable(check, answer) for answer in answers]
    except TimeoutError:
        raise BadInput(f"the task's pattern takes over {MAX_MATCH_SECONDS} seconds on one answer") from None


def _taken(check: Check, written: str) -> str | None:
    text = written
    for step in check.filters:
        filtered = _filtered(step, text)
        if filtered is None:
            return None
        text = filtered
    return last_number(text) if check.by_number else text


def _filtered(step: Filter, text: str) -> str | None:
    match step.kind:
        case "strip":
            return text.strip()
        case "lower":
            return text.lower()
        case "upper":
            return text.upper()
    matches = regex.findall(step.pattern, text, timeout=MAX_MATCH_SECONDS)
    if not -len(matches) <= step.which < len(matches):
        return step.fallback
    groups = matches[step.which]
    found = groups if isinstance(groups, str) else next(filter(None, groups), step.fallback)
    return found and found.strip()


def _comparable(check: Check, text: str) -> str | Decimal:
    if check.by_number:
        return Decimal(last_number(text) or "NaN")
    for pattern in check.ignored_patterns:
        text = regex.sub(pattern, "", text, timeout=MAX_MATCH_SECONDS)
    if check.ignores_case:
        text = text.lower()
    ignored = string.punctuation * check.ignores_punctuation + string.digits * check.ignores_digits
    text = text.translate(str.maketrans("", "", ignored))
    return text.strip() if check.strips_the_answer else text
