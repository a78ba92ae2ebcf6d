"""A task from files, whose form is seen from their records."""

import random
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

from raytrain.data.sources.notes import COLUMN, Note, quoted
from raytrain.data.sources.readers import all_pieces, first_example, parts_of, rows_of
from raytrain.data.sources.readers.records import Records, Rows, field, named
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError
from raytrain.evaluation.forms import ADVICE, Fields, UnclearTask, fields_of, refuse_dropped_fields
from raytrain.evaluation.questions import Question, draw_shots, read_questions
from raytrain.evaluation.tasks import Item, ReadTask, loaded, require_small
from raytrain.evaluation.written import read_written
from raytrain.spec.sections.evaluation import Scored, Task
from raytrain.utils.formatting import plural


class _WholeRecords:
    wanted: str | None = None
    chosen: str | None = None

    def columns(self, names: Sequence[str], strings: Sequence[str], place: str) -> list[str]:
        return list(names)

    def records(self, rows: Rows, head: Sequence[Any] = ()) -> Records:
        raise NotImplementedError


def records_of(corpus: Corpus) -> Rows:
    return chain.from_iterable(rows_of(file, _WholeRecords(), corpus) for file in corpus.files)


def fields_in(task: Task, corpus: Corpus) -> Fields | None:
    """None for a corpus."""
    first = None if task.column or task.template else next(records_of(corpus), None)
    return fields_of(task, *first) if first else None


def read_files(task: Task, corpus: Corpus, settings: Scored) -> ReadTask:
    fields = fields_in(task, corpus)
    if settings.shots and (fields is None or fields.form == "pairs"):
        raise DataError(f"{corpus.location}: shots are for items with a right answer, and these have none")
    if fields is None:
        return _read_corpus(task, corpus, settings)
    if fields.form == "written":
        return read_written(task, fields, records_of(corpus), corpus, settings)
    limit = None if settings.shots else settings.limit  # Shots are drawn from the whole file.
    pool = read_questions(task, fields, records_of(corpus), limit, corpus.location)
    questions = pool[: settings.limit]
    items = _small(_with_shots(questions, pool, settings, corpus.location), corpus.location)
    departures = []
    count = sum(question.is_joined_otherwise for question in questions)
    if count and fields.form != "last_word":  # lm-eval puts nothing before a last word by itself.
        departures.append(
            f"In {plural(count, 'item')}, the text needs no space before an answer. lm-eval would add one."
        )
    texts = [question.solved for question in questions]
    return ReadTask(loaded(fields.form, items, settings.context), texts, departures)


def _small(items: Iterator[Item], name: str) -> list[Item]:
    taken = []
    chars = 0
    for item in items:
        taken.append(item)
        chars += item.chars
        require_small(name, len(taken), chars)
    if not taken:
        raise DataError(f"{name}: it is empty")
    return taken


def _with_shots(
    questions: list[Question], pool: list[Question], settings: Scored, name: str
) -> Iterator[Item]:
    rng = random.Random(settings.seed)
    for question in questions:
        drawn = draw_shots(question, pool, settings.shots or 0, rng, name)
        solved = "".join("".join(each.solved) + "\n\n" for each in drawn)
        requests = [(solved + context, answer) for context, answer in question.requests]
        yield Item(requests, question.gold, question.lengths)


def _read_corpus(task: Task, corpus: Corpus, settings: Scored) -> ReadTask:
    first = None if task.column or task.template else next(records_of(corpus), None)
    if first:
        _require_only_text(task, corpus, first[1], settings.limit)
    items = _small(islice(_documents(corpus), settings.limit), corpus.location)
    return ReadTask(loaded("corpus", items, settings.context), [item.requests[0] for item in items], [])


def _require_only_text(task: Task, corpus: Corpus, first_place: str, limit: int | None) -> None:
    if first_example(corpus, required=False):
        raise UnclearTask(f"{first_place}: chats are scored as a spec's data.test")
    try:
        opening = next(next(parts_of(corpus)).pieces(), None)
    except DataError as error:
        cause = str(error) if first_place in str(error) else f"{first_place}: {error}"
        raise UnclearTask(f"{cause}. {ADVICE}") from None
    if not (isinstance(opening, Note) and opening.unit == COLUMN):
        return
    fields = Fields("corpus", opening.text)
    for record, place in islice(records_of(corpus), limit):
        usual = named("text", list(record)) if isinstance(record, dict) else None
        if usual and usual.lower() != opening.text.lower() and not record[usual]:
            raise DataError(f"{place}: {quoted(usual)} is empty. Set `column` on the task to score another")
        refuse_dropped_fields(task, fields, record, str(field(record, opening.text)), place)


def _documents(corpus: Corpus) -> Iterator[Item]:
    parts = []
    chars = 0
    for piece in all_pieces(corpus):
        parts.append(str(piece.content))
        chars += len(piece.content)
        require_small(corpus.location, 0, chars)
        if piece.ends_document:
            yield Item([("", "".join(parts))])
            parts.clear()
