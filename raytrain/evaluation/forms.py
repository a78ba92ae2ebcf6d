"""Which fields of a task's records are its question, its choices and its answer."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from raytrain.data.selection.words import UNSPACED
from raytrain.data.sources.notes import quoted
from raytrain.data.sources.readers.examples import METADATA
from raytrain.data.sources.readers.records import columns_of, listed, named
from raytrain.errors import DataError
from raytrain.evaluation.tasks import Form
from raytrain.spec.sections.evaluation import QUESTION_KEYS, WRITING_KEYS, Task

SCORES = "target_scores"  # BIG-bench's choices, each with whether it is right
_QUERIES = ("query", "question", "input", "prompt", "context", "ctx", "goal", "sentence", "premise", "text")
_CHOICES = ("choices", "options", "endings", "candidates", SCORES)
_GOLDS = ("gold", "label", "answer", "answerkey", "answer_index", "answer_idx", "correct", "target")
_PROMPTS = ("prompt", "question", "query", "problem", "instruction", "input", "messages")
_ANSWERS = ("answer", "answers", "target", "completion", "response", "output")
_PAIR = ("sentence_good", "sentence_bad")
_NUMBERED_CHOICE = re.compile(r"(choice|option|sol|ending|answer)_?(\d{1,3}|[a-z])", re.IGNORECASE)
_PROSE = re.compile(rf"\S\s+\S+\s+\S|[{UNSPACED}]{{4}}")
ADVICE = (
    "A task's records have query + choices + gold, or prompt + answer, or context + continuation, or "
    "context_options + continuation + gold, or sentence_good + sentence_bad, or a text. The task's keys "
    "name other fields, "
    "as in `--on '{path: FILE, query: a, choices: [b, c], gold: d}'`, and `column` makes it a corpus"
)


class UnclearTask(DataError):
    """Its records can be read, but not how they are to be scored."""


@dataclass(frozen=True)
class Fields:
    form: Form
    query: str | None = None  # a field, or a template
    choices: str | Sequence[str] | None = None
    contexts: str | Sequence[str] | None = None
    continuation: str | None = None
    gold: str | None = None
    answer: str | None = None

    @property
    def names(self) -> list[str]:
        names = []
        for given in (self.query, self.choices, self.contexts, self.continuation, self.gold, self.answer):
            if isinstance(given, str):
                names += columns_of(given) or [given]
            else:
                names += given or ()
        return names


def fields_of(task: Task, record: Any, place: str) -> Fields | None:
    """By the task's keys, and else by the first record's names. It is None for a corpus."""
    ignored = {name.lower() for name in task.ignore or ()}
    names = (
        [name for name in record if name.strip().lower() not in ignored] if isinstance(record, dict) else []
    )
    asks_for_writing = any(getattr(task, key) is not None for key in WRITING_KEYS)
    has_keys = asks_for_writing or any(getattr(task, key) for key in QUESTION_KEYS if key != "delimiter")
    pair = [name for name in (named(wanted, names) for wanted in _PAIR) if name]
    if len(pair) == 2 and not has_keys:
        return Fields("pairs", choices=pair)

    query = task.query or _first(_QUERIES, names)
    gold = task.gold or _first(_GOLDS, names)
    continuation = task.continuation or named("continuation", names)
    contexts = task.contexts or named("context_options", names)
    choices = task.choices or _first(_CHOICES, names) or _columns_of_choices(names)
    prompt = task.query or _first(_PROMPTS, names) or (query if asks_for_writing else None)
    answer = task.answer or _first(_ANSWERS, names)
    if prompt and answer and (asks_for_writing or not (choices or contexts or continuation or task.gold)):
        return Fields("written", prompt, answer=answer)
    if asks_for_writing:
        raise UnclearTask(
            f"{place}: a record with {listed(names)} has no prompt and answer. "
            "The task's `query` and `answer` name their fields"
        )
    if contexts and continuation and gold and not task.choices:
        return Fields("choices", contexts=contexts, continuation=continuation, gold=gold)
    if isinstance(choices, str) and choices.lower() == SCORES and not task.gold:
        return Fields("choices", query, choices)
    if choices and gold and not task.continuation:
        return Fields("choices", query, choices, gold=gold)
    if continuation and (query or ignored) and not contexts:
        return Fields("last_word", query, continuation=continuation)

    has_text = _first(("text", "content"), names)
    if has_keys or choices or contexts or continuation or pair or (query and not has_text):
        raise UnclearTask(f"{place}: a record with {listed(names)} is of no known form. {ADVICE}")
    return None


def _first(wanted: Sequence[str], names: Sequence[str]) -> str | None:
    return next(filter(None, (named(name, names) for name in wanted)), None)


def _columns_of_choices(names: Sequence[str]) -> list[str] | None:
    """Such as `choice0` to `choice3`, or `A` to `D`."""
    by_suffix = {}
    stems = set()
    for name in names:
        match = _NUMBERED_CHOICE.fullmatch(name.strip())
        if match:
            stems.add(match[1].lower())
            by_suffix[match[2].upper()] = name
    if not by_suffix:
        by_suffix = {name.strip(): name for name in names if len(name.strip()) == 1 and name.isupper()}
    count = len(by_suffix)
    for suffixes in (map(str, range(count)), map(str, range(1, count + 1)), ascii_uppercase[:count]):
        columns = [by_suffix[suffix] for suffix in suffixes if suffix in by_suffix]
        if len(columns) == count > 1 and len(stems) < 2:
            return columns
    return None


def refuse_dropped_fields(task: Task, fields: Fields, record: Any, scored: str, place: str) -> None:
    """A field may say where a record came from, or repeat what is scored. Other text would be lost."""
    if not isinstance(record, dict):
        return
    used = [name.strip().lower() for name in (*fields.names, *(task.ignore or ()))]
    for name, value in record.items():
        key = name.strip().lower()
        if any(each == key or each.startswith(f"{key}.") for each in used) or METADATA.fullmatch(key):
            continue
        if value not in (None, "", [], {}) and _would_be_missed(fields, key, value, scored):
            template = f"{{{name}}}\\n{{{fields.query or 'question'}}}"
            remedy = f'Put it into the query, as `query: "{template}"` does'
            if fields.form == "corpus":
                remedy = f"Set `column: {fields.query}` on the task to score that as a corpus"
            raise UnclearTask(
                f"{place}: the field {quoted(name)} would not be scored. {remedy}, or list it under "
                f"`ignore`, as in `--on '{{path: FILE, ignore: [{name}]}}'`"
            )


def _would_be_missed(fields: Fields, key: str, value: Any, scored: str) -> bool:
    if key in _GOLDS and fields.form == "corpus":
        return True
    unscored = [text for text in strings_in(value) if text.strip() not in scored]
    lacks_a_query = not (fields.query or fields.contexts) and fields.form != "pairs"
    if key in (*_QUERIES, *_CHOICES, "continuation", "passage") or lacks_a_query:
        return bool(unscored)
    return fields.form != "pairs" and any(map(_PROSE.search, unscored))


def strings_in(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from strings_in(inner)
