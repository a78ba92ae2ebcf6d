"""A task from files, whose form is seen from their records."""

import json
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import Any, NamedTuple

from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.listing import list_files
from raytrain.data.sources.readers import all_pieces, first_example, rows_of
from raytrain.data.sources.readers.records import Records, Rows, field, listed, named, require_text
from raytrain.data.sources.recipes import Corpus, PinnedFile
from raytrain.errors import DataError
from raytrain.evaluation.tasks import Form, Item, LoadedTask, require_small
from raytrain.spec.sections import evaluation

_FIELDS: dict[Form, tuple[str, ...]] = {
    "choices": ("query", "choices", "gold"),
    "last_word": ("context", "continuation"),
    "pairs": ("sentence_good", "sentence_bad"),
}
_FORMS = (
    "A task's records have " + ", or ".join(" + ".join(each) for each in _FIELDS.values()) + ", or a text"
)
MAX_CHOICES = 1000


class _Question(NamedTuple):
    context: str
    answers: list[str]  # each with what joins it to the context
    gold: int


class _WholeRecords:
    wanted: str | None = None
    chosen: str | None = None

    def columns(self, names: Sequence[str], strings: Sequence[str], place: str) -> list[str]:
        return list(names)

    def records(self, rows: Rows) -> Records:
        raise NotImplementedError


def read_task(
    source: evaluation.Task, settings: evaluation.Scored, access: AccessPolicy | None = None
) -> LoadedTask:
    files = list_files(source, access).files
    corpus = Corpus.of(source, tuple(PinnedFile(f.path, f.size, f.stamp, f.format, "", None) for f in files))
    if corpus.tokenized:
        raise DataError(f"{corpus.location} is tokenized, and a task is text: give it as a spec's data.test")
    rows = chain.from_iterable(rows_of(file, _WholeRecords(), corpus) for file in corpus.files)
    first = None if source.column or source.template else next(rows, None)
    form = _form_of(*first) if first else "corpus"
    if settings.shots and form in ("corpus", "pairs"):
        raise DataError(f"{corpus.location}: shots are for choices and last words, and this has neither")
    if first and form != "corpus":
        questions = (_question(form, *row) for row in chain([first], rows))
        items = _items(questions, settings, corpus.location)
    else:
        items = _documents(corpus, first[1] if first else corpus.location)
    taken, chars = list[Item](), 0
    for item in islice(items, settings.limit):
        taken.append(item)
        require_small(corpus.location, len(taken), chars := chars + item.chars)
    if not taken:
        raise DataError(f"{corpus.location}: it is empty")
    return LoadedTask(form, taken, settings.context)


def _form_of(record: Any, place: str) -> Form:
    names = list(record) if isinstance(record, dict) else []
    found = {form: [key for key in keys if named(key, names)] for form, keys in _FIELDS.items()}
    for form, keys in _FIELDS.items():
        if len(found[form]) == len(keys):
            return form
    if any(found.values()) and not (named("text", names) or named("content", names)):
        raise DataError(f"{place}: a record with {listed(names)} is of no known form. {_FORMS}")
    return "corpus"


def _question(form: Form, record: Any, place: str) -> _Question:
    def value(key: str) -> Any:
        if (found := field(record, key)) is None:
            raise DataError(f'{place}: no "{key}", which the first record has')
        return found

    def text(found: Any, what: str) -> str:
        is_number = isinstance(found, int | float) and not isinstance(found, bool)
        if not (checked := require_text(str(found) if is_number else found, f"{place}, {what}")).strip():
            raise DataError(f"{place}: {what} is empty")
        return checked

    if form == "pairs":
        return _Question("", [f" {text(value(key), key)}" for key in _FIELDS[form]], 0)
    context = require_text(value(_FIELDS[form][0]), place)
    if form == "last_word":
        word = text(value("continuation"), "continuation")
        return _Question(context, [word if word[0] == " " or context[-1:].isspace() else f" {word}"], 0)
    choices, gold = _from_a_cell(value("choices")), _from_a_cell(value("gold"))
    if not isinstance(choices, list) or not 2 <= len(choices) <= MAX_CHOICES:
        raise DataError(f"{place}: choices is a list of 2 to {MAX_CHOICES:,} texts")
    if type(gold) not in (int, float) or gold not in range(len(choices)):
        raise DataError(
            f"{place}: gold is {gold!r:.40}, and must be a choice's number, from 0 to {len(choices) - 1}"
        )
    return _Question(context, [f" {text(each, f'choice {n}')}" for n, each in enumerate(choices)], int(gold))


def _from_a_cell(value: Any) -> Any:
    """A table holds a number or a list as text."""
    with suppress(TypeError, ValueError, RecursionError):
        return json.loads(value)
    return value


def _items(questions: Iterator[_Question], settings: evaluation.Scored, name: str) -> Iterator[Item]:
    """The examples come from the file itself, by the draws of lm-eval, and never are the item."""
    shots, rng, pool, chars = settings.shots or 0, random.Random(settings.seed), list[_Question](), 0
    for question in questions if shots else ():
        pool.append(question)
        require_small(
            name, len(pool), chars := chars + len(question.context) + sum(map(len, question.answers))
        )
    for question in pool or questions:
        drawn = [each for each in rng.sample(pool, min(len(pool), shots + 1)) if each != question][:shots]
        if len(drawn) < shots:
            if len(others := [each for each in pool if each != question]) < shots:
                raise DataError(f"{name}: {shots} shots take {shots + 1} different items")
            drawn = rng.sample(others, shots)
        context = "".join(f"{each.context}{each.answers[each.gold]}\n\n" for each in drawn) + question.context
        answers = question.answers
        yield Item([(context, each) for each in answers], question.gold, [len(each) - 1 for each in answers])


def _documents(corpus: Corpus, place: str) -> Iterator[Item]:
    parts, chars = list[str](), 0
    try:
        if not corpus.column and first_example(corpus, required=False):
            raise DataError(f"{place}: chats and prompts are scored as a spec's data.test")
        for piece in all_pieces(corpus):
            parts.append(str(piece.content))
            require_small(corpus.location, 0, chars := chars + len(piece.content))
            if piece.ends_document:
                yield Item([("", "".join(parts))])
                parts.clear()
    except DataError as error:
        if parts or chars or place == corpus.location:
            raise
        raise DataError(f"{error if place in str(error) else f'{place}: {error}'}. {_FORMS}") from None
