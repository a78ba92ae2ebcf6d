"""A file of prompts and answers, as a task whose answers the model writes."""

import random
from collections.abc import Iterator
from itertools import islice
from typing import Any, NamedTuple

from raytrain.data.sources.notes import quoted
from raytrain.data.sources.pieces import Message
from raytrain.data.sources.readers.messages import is_chat, messages_of
from raytrain.data.sources.readers.records import Rows, field
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError
from raytrain.evaluation.forms import Fields, UnclearTask, refuse_dropped_fields
from raytrain.evaluation.joins import joined
from raytrain.evaluation.judging import last_number
from raytrain.evaluation.questions import draw_shots, from_a_cell, query_in, text_in, value_in
from raytrain.evaluation.tasks import (
    Check,
    Filter,
    Item,
    LoadedTask,
    Prompt,
    ReadTask,
    Rules,
    Writing,
    require_small,
)
from raytrain.spec.sections.evaluation import Scored, Task
from raytrain.types.scores import EXACT_MATCH
from raytrain.utils.formatting import plural

_AFTER_A_SHOT = "\n\n"


class _Record(NamedTuple):
    turns: list[Message]  # A prompt that is a text is one turn of the user.
    answers: list[str]  # Any of them is right.
    solved: tuple[str, str]  # as plain text: the prompt, and its first answer with what joins the two


def read_written(task: Task, fields: Fields, rows: Rows, corpus: Corpus, settings: Scored) -> ReadTask:
    limit = None if settings.shots else settings.limit  # Shots are drawn from the whole file.
    pool = list(islice(_records(task, fields, rows, corpus), limit))
    records = pool[: settings.limit]
    rng = random.Random(settings.seed)
    items = []
    prompts = []
    chars = 0
    for record in records:
        shots = draw_shots(record, pool, settings.shots or 0, rng, corpus.location)
        question, answer = record.solved
        solved = "".join("".join(shot.solved) + _AFTER_A_SHOT for shot in shots)
        # Most tokenizers put a space at the start of the next word, so that is left for the model to write.
        items.append(Item([(solved + question.rstrip(" "), answer)]))
        chat = None if task.chat is False else _chat_of(record, shots)
        prompts.append(Prompt(question, record.answers, chat))
        chars += items[-1].chars
        require_small(corpus.location, len(items), chars)
    writing = Writing(prompts, [_rules_of(task, records)], task.chat)
    texts = [record.solved for record in records]
    departures = []
    spaced = sum(question.endswith(" ") for question, _ in texts)
    if spaced:
        departures.append(
            f"In {plural(spaced, 'item')}, a space ends the prompt. As plain text it is left for the model "
            "to write, and lm-eval would give it."
        )
    return ReadTask(LoadedTask("written", items, settings.context, writing=writing), texts, departures)


def _records(task: Task, fields: Fields, rows: Rows, corpus: Corpus) -> Iterator[_Record]:
    assert fields.query
    assert fields.answer
    chars = 0
    for count, (record, place) in enumerate(rows, start=1):
        try:
            turns = _turns_in(record, fields.query, place, corpus)
            answers = _answers_in(record, fields.answer, place, are_numbers=task.match == "number")
        except DataError as error:  # The record is sound, so `decontaminate` can still look for its text.
            raise UnclearTask(str(error)) from None
        prompt = "\n\n".join(turn["content"] for turn in turns)
        scored = "\n".join([prompt, *answers])
        refuse_dropped_fields(task, fields, record, scored, place)
        chars += len(scored)
        require_small(corpus.location, count, chars)
        yield _Record(turns, answers, (prompt, joined(prompt, answers[:1], task.delimiter)[0]))


def _turns_in(record: Any, query: str, place: str, corpus: Corpus) -> list[Message]:
    if not is_chat(field(record, query)):
        return [{"role": "user", "content": text_in(query_in(record, query, place), query, place)}]
    turns = messages_of(field(record, query), place, corpus)
    if turns[-1]["role"] == "assistant":
        raise DataError(f"{place}: {query} ends with the assistant's turn, which the model is to write")
    return turns


def _answers_in(record: Any, name: str, place: str, *, are_numbers: bool) -> list[str]:
    value = value_in(record, name, place)
    # TRL's conversational completions are a list of one message.
    if isinstance(value, list) and is_chat(value) and len(value) == 1:
        value = value[0].get("content")
    # A table's cell holds a list as text. Under any other name, such a text is the answer itself.
    values = from_a_cell(value) if name.lower() == "answers" else value
    values = values if isinstance(values, list) else [value]
    answers = [text_in(each, name, place) for each in values]
    if not answers:
        raise DataError(f"{place}: {name} is empty")
    for answer in answers:
        if are_numbers and last_number(answer) is None:
            raise DataError(f"{place}: {name} is {quoted(answer)}, and `match: number` needs a number in it")
    return answers


def _chat_of(record: _Record, shots: list[_Record]) -> list[Message]:
    """Each shot is a turn of its own, after the item's system prompt."""
    if not shots:
        return record.turns
    chat = [turn for turn in record.turns if turn["role"] == "system"]
    for shot in shots:
        chat += [turn for turn in shot.turns if turn["role"] != "system"]
        chat.append({"role": "assistant", "content": shot.answers[0]})
    return chat + [turn for turn in record.turns if turn["role"] != "system"]


def _rules_of(task: Task, records: list[_Record]) -> Rules:
    filters = [Filter("regex", task.pattern)] if task.pattern else []
    check = Check([*filters, Filter("strip")], by_number=task.match == "number", strips_the_answer=True)
    if task.until:
        return Rules({EXACT_MATCH: check}, task.until, task.until, task.max_tokens)
    # Without a chat's end of turn, a model runs on. It is stopped where no right answer would go on.
    stops = ["\n", _AFTER_A_SHOT] if check.takes_the_whole_text else [_AFTER_A_SHOT]
    answers = [answer for record in records for answer in record.answers]
    stops = [stop for stop in stops if not any(stop in answer for answer in answers)]
    return Rules({EXACT_MATCH: check}, stops[:1], [], task.max_tokens)
