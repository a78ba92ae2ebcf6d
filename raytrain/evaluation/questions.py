"""A task's records as questions, each with its answers and the right one."""

import ast
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from string import ascii_uppercase
from typing import Any, NamedTuple, Protocol, TypeVar

from raytrain.data.sources.notes import quoted
from raytrain.data.sources.readers.json_files import SPELLING_DECODER
from raytrain.data.sources.readers.records import Rows, columns_of, field, filled, require_text
from raytrain.errors import DataError
from raytrain.evaluation.forms import Fields, UnclearTask, refuse_dropped_fields
from raytrain.evaluation.joins import joined
from raytrain.evaluation.tasks import require_small
from raytrain.spec.sections.evaluation import MAX_CHOICES, Task

_WAYS = {
    "from_0": "a choice's number, from 0 to {last}",
    "from_1": "a choice's number, from 1 to {count}",
    "letter": "a choice's letter",
    "text": "a choice's text",
}
_BLANK = "_"  # where Winogrande's sentences take a choice


class Question(NamedTuple):
    requests: list[tuple[str, str]]  # a context, and an answer with what joins it to that
    gold: int
    lengths: list[int]  # of the answers, without the join
    is_joined_otherwise: bool  # than by lm-eval's one space

    @property
    def solved(self) -> tuple[str, str]:
        return self.requests[self.gold]


class _Choices(NamedTuple):
    texts: list[str]
    labels: Sequence[str]


class _Read(NamedTuple):
    question: Question
    golds: dict[str, int]  # the right choice, by each way to read the record's gold that fits it


def read_questions(task: Task, fields: Fields, rows: Rows, limit: int | None, name: str) -> list[Question]:
    reader = _Reader(task, fields)
    records = (reader.read(record, place) for record, place in rows)
    taken = []
    chars = 0
    for read in islice(records, limit):
        taken.append(read)
        chars += sum(len(context) + len(answer) for context, answer in read.question.requests)
        require_small(name, len(taken), chars)
    if fields.query and not any(read.question.requests[0][0].strip() for read in taken):
        raise DataError(
            f"{name}: {quoted(fields.query)} is empty in every record. If the items have no context, "
            "list it under the task's `ignore`"
        )
    way = _only_way(reader, taken, records, name)
    return [read.question._replace(gold=read.golds[way]) for read in taken]


class _Solved(Protocol):
    @property
    def solved(self) -> tuple[str, str]: ...


Solved = TypeVar("Solved", bound=_Solved)


def draw_shots(item: Solved, pool: list[Solved], shots: int, rng: random.Random, name: str) -> list[Solved]:
    """They come by the draws of lm-eval. None is the item, nor a copy of it with other wrong choices."""
    drawn = rng.sample(pool, min(len(pool), shots + 1))
    drawn = [each for each in drawn if each.solved != item.solved][:shots]
    if len(drawn) == shots:
        return drawn
    others = [each for each in pool if each.solved != item.solved]
    if len(others) < shots:
        raise DataError(f"{name}: {shots} shots take {shots + 1} different items")
    return rng.sample(others, shots)


def _only_way(reader: "_Reader", taken: list[_Read], later: Iterator[_Read], name: str) -> str:
    """Records past the limit are read too while there is a doubt, so that a limit changes no answer."""
    readings = {way: tuple(read.golds[way] for read in taken) for way in reader.ways}
    while len({readings[way] for way in reader.ways}) > 1:
        if next(later, None) is None:
            options = " or ".join(f"`gold_is: {way}`" for way in reader.ways)
            raise UnclearTask(f"{name}: its answers can be read in several ways. Set {options} on the task")
    return reader.ways[0]


class _Reader:
    def __init__(self, task: Task, fields: Fields) -> None:
        self._task = task
        self._fields = fields
        self.ways = [task.gold_is] if task.gold_is else list(_WAYS)  # that fit every record so far

    def read(self, record: Any, place: str) -> _Read:
        fields = self._fields
        context = query_in(record, fields.query, place) if fields.query else ""
        choices: _Choices | None
        if fields.choices:
            choices = _choices_in(
                record, fields.choices, "choice" if fields.form == "choices" else "sentence", place
            )
            contexts, answers = self._around(context, choices.texts)
        else:
            assert fields.continuation
            answer = text_in(value_in(record, fields.continuation, place), fields.continuation, place)
            choices = _choices_in(record, fields.contexts, "context", place) if fields.contexts else None
            contexts = choices.texts if choices else [context]
            answers = [answer] * len(contexts)

        question = self._question(contexts, answers)
        scored = "\n".join([context, *("".join(request) for request in question.requests)])
        refuse_dropped_fields(self._task, fields, record, scored, place)
        if choices and fields.gold:
            return _Read(question, self._golds(value_in(record, fields.gold, place), choices, place))
        gold = _best_scored(record, fields.choices, place) if isinstance(fields.choices, str) else 0
        return _Read(question, dict.fromkeys(_WAYS, gold))

    def _around(self, context: str, choices: list[str]) -> tuple[list[str], list[str]]:
        """Winogrande's choices fill a blank, and what follows that is scored."""
        before, _, after = context.partition(_BLANK)
        is_cloze = str(self._fields.query).lower() == "sentence" and context.count(_BLANK) == 1
        if not is_cloze:
            return [context] * len(choices), choices
        if after.strip():
            return [before + choice for choice in choices], [after] * len(choices)
        return [before] * len(choices), choices

    def _question(self, contexts: list[str], answers: list[str]) -> Question:
        delimiter = self._task.delimiter
        if len(set(contexts)) == 1:
            continuations = joined(contexts[0], answers, delimiter)
        else:
            continuations = [joined(context, answers[:1], delimiter)[0] for context in contexts]
        is_joined_otherwise = delimiter is None and continuations != [f" {answer}" for answer in answers]
        lengths = [len(answer.removeprefix(" ")) for answer in answers]
        return Question(list(zip(contexts, continuations, strict=True)), 0, lengths, is_joined_otherwise)

    def _golds(self, gold: Any, choices: _Choices, place: str) -> dict[str, int]:
        name = str(self._fields.gold)
        number = _whole_number(gold)
        ways = self.ways
        if not self._task.gold_is and (isinstance(gold, int | float) or number is not None):
            counts_from_0 = name.lower() == "gold" or choices.labels[0] == "0"
            ways = ["from_0"] if counts_from_0 and "from_0" in ways else ways
        word = str(gold).strip()
        texts = [text.strip() for text in choices.texts]
        labels = [label.upper() for label in choices.labels]
        candidates = {
            "from_0": number,
            "from_1": None if number is None else number - 1,
            "letter": labels.index(word.upper())
            if word.upper() in labels and not self._is_by_columns(number)
            else None,
            "text": texts.index(word) if word in texts else None,
        }
        found = {way: at for way in ways if (at := candidates[way]) is not None and 0 <= at < len(texts)}
        if not found:
            wanted = ", or ".join(_WAYS[way].format(last=len(texts) - 1, count=len(texts)) for way in ways)
            raise DataError(f"{place}: {name} is {gold!r:.40}, and must be {wanted}")
        self.ways = list(found)
        return found

    def _is_by_columns(self, number: int | None) -> bool:
        """The numbers in the columns' names are no labels: PIQA's answer 1 is its `sol2`."""
        return number is not None and not isinstance(self._fields.choices or self._fields.contexts, str)


def query_in(record: Any, query: str, place: str) -> str:
    """`query` is a field, or a template."""
    for name in columns_of(query):
        value_in(record, name, place)
    if columns_of(query):
        return filled(query, record, place)
    return require_text(_spelled(value_in(record, query, place)), place)


def value_in(record: Any, name: str, place: str) -> Any:
    value = field(record, name)
    if value is None:
        raise DataError(f'{place}: no "{name}", which the task needs')
    return value


def _spelled(value: Any) -> Any:
    is_number = isinstance(value, int | float) and not isinstance(value, bool)
    return str(value) if is_number else value


def text_in(value: Any, what: str, place: str) -> str:
    text = require_text(_spelled(value), f"{place}, {what}")
    if not text.strip():
        raise DataError(f"{place}: {what} is empty")
    return text


def _whole_number(value: Any) -> int | None:
    """A table holds it as text, and may write it as 1.0."""
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        return None
    with suppress(ValueError, OverflowError):
        if float(value).is_integer():
            return int(float(value))
    return None


def from_a_cell(value: Any) -> Any:
    """A table holds a list as JSON, or as pandas writes one of texts."""
    if not isinstance(value, str):
        return value
    with suppress(ValueError, RecursionError):
        return SPELLING_DECODER.decode(value.strip())
    # NumPy writes its arrays without commas, and Python would join their texts into one.
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        texts = ast.literal_eval(value.strip())
        if isinstance(texts, list) and all(isinstance(text, str) for text in texts):
            return texts
    return value


def _choices_in(record: Any, names: str | Sequence[str], what: str, place: str) -> _Choices:
    labels: Sequence[str] = ascii_uppercase
    if not isinstance(names, str):
        values = [field(record, name) for name in names]
        while len(values) > 2 and values[-1] in (None, ""):  # A table has columns for its longest item.
            values.pop()
        values = [value_in(record, name, place) for name in names[: len(values)]]
        if names[0].strip().endswith("0"):
            labels = [str(number) for number in range(len(values))]
    else:
        values = from_a_cell(value_in(record, names, place))
        if isinstance(values, dict) and isinstance(values.get("text"), list):  # as in ARC
            labels = list(map(str, values.get("label") or labels))
            values = values["text"]
        elif isinstance(values, dict) and _are_scores(values):
            values = list(values)
        elif isinstance(values, dict):
            labels = list(values)
            values = list(values.values())
    if not isinstance(values, list) or not 2 <= len(values) <= MAX_CHOICES:
        raise DataError(f"{place}: {names} is a list of 2 to {MAX_CHOICES:,} texts")
    return _Choices(
        [text_in(value, f"{what} {number}", place) for number, value in enumerate(values)], labels
    )


def _are_scores(choices: dict[str, Any]) -> bool:
    return all(isinstance(score, int | float) for score in choices.values()) and not set(choices) <= {
        *ascii_uppercase
    }


def _best_scored(record: Any, name: str, place: str) -> int:
    choices = from_a_cell(value_in(record, name, place))
    scores = list(choices.values()) if isinstance(choices, dict) else []
    if scores.count(1) != 1 or scores.count(0) != len(scores) - 1:
        raise DataError(f"{place}: {name} must give 1 to one choice, and 0 to each of the others")
    return scores.index(1)
