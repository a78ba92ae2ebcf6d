"""Records that are a chat, an instruction, or a prompt with its completion."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from raytrain.data.sources.notes import COLUMN, Note, quoted
from raytrain.data.sources.pieces import Example, Message
from raytrain.data.sources.readers.messages import as_list, doubts_about, is_chat, messages_of, tools_of
from raytrain.data.sources.readers.records import (
    NotExamples,
    Records,
    Rows,
    columns_of,
    field,
    filled,
    leaves,
    listed,
    named,
    require_columns,
    require_text,
    sampled,
)
from raytrain.data.sources.readers.streams import MAX_EXAMPLE_CHARS, MAX_MESSAGES
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError

CHATS = ("messages", "conversations", "conversation")
_SYSTEMS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_VERDICTS = ("label", "kto_tag")
# They say where a record came from, and nothing of what it means.
METADATA = re.compile(
    r"(.*_)?((uu)?id|idx|index|hash|url|source|dataset|subset|split|category|topic|lang(uage)?|licen[cs]e|"
    r"model|date|timestamp)|created(_at)?|meta(data)?|__index_level_0__|",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class _Form:
    """The columns that make an example: a chat, or else a prompt and an answer."""

    chat: str | None = None
    prompt: tuple[str, ...] = ()  # an instruction is followed by its input
    answer: str | None = None
    is_instruction: bool = False
    history: str | None = None

    @property
    def columns(self) -> list[str]:
        return list(filter(None, (self.chat, self.history, *self.prompt, self.answer)))


def holds_messages(values: Sequence[Any]) -> bool:
    return any(map(is_chat, values))


def _first(wanted: Sequence[str], names: Sequence[str]) -> str | None:
    return next(filter(None, (named(name, names) for name in wanted)), None)


def _form_of(columns: dict[str, list[Any]]) -> _Form | None:
    names = list(columns)
    chats = [name for name in names if holds_messages(columns[name])]
    lists = [name for name in names if any(isinstance(value, list) for value in columns[name])]
    chat = _first(CHATS, chats + lists)
    if chat:
        return _Form(chat)
    prompt = named("prompt", names)
    if prompt and (answer := _first(("completion", "response"), names)):
        return _Form(prompt=(prompt,), answer=answer)
    task = named("instruction", names)
    if task and (answer := _first(("output", "response"), names)):
        inputs = filter(None, (named(name, names) for name in ("input", "context")))
        return _Form(None, (task, *inputs), answer, is_instruction=True, history=named("history", names))
    is_alone = len(chats) == 1 and not _first(("text", "content", "rejected"), names)
    return _Form(chats[0]) if is_alone else None


def advice_on_examples(columns: dict[str, list[Any]]) -> str | None:
    """For records that cannot be read as they are, but may hold examples."""
    names = list(columns)
    if _form_of(columns):
        return "It holds examples: set `examples: true` on the source"
    chosen = named("chosen", names)
    if chosen and named("rejected", names):
        prompt = _first(("prompt", "question", "instruction", "input"), names)
        is_whole = any(is_chat(value) and len(as_list(value)) > 1 for value in columns[chosen])
        keys = f'prompt: "{{{prompt}}}", completion: "{{{chosen}}}"'
        keys = keys if prompt and not is_whole else f"column: {chosen}"
        return f"It holds preferences: add a `dpo` section. To learn only the chosen answers, set `{keys}`"
    chats = [name for name in names if holds_messages(columns[name])]
    return f"Set `column: {chats[0]}` on the source" if chats else None


def _as_record(value: Any) -> Any:
    return {"messages": value} if is_chat(value) else value


class ExamplePicker:
    chosen: str | None = None

    def __init__(self, corpus: Corpus) -> None:
        self.wanted = corpus.column
        self._prompt = corpus.prompt
        self._completion = corpus.completion
        self._is_chosen = bool(self.wanted or self._prompt)  # by the spec
        self._corpus = corpus

    def columns(self, names: Sequence[str], strings: Sequence[str], place: str) -> list[str]:
        return list(names)

    def records(self, rows: Rows, head: Sequence[Any] = ()) -> Records:
        rows = ((_as_record(value), place) for value, place in rows)
        sample, place, rows = sampled(rows, list(map(_as_record, head)))
        if not sample:
            return
        form = self._form(sample, place)
        names = list({name: None for record in sample if isinstance(record, dict) for name in record})
        has_more = any(field(record, name) for record in sample for name in (*_SYSTEMS, *_TOOLS))
        yield Note(", ".join(dict.fromkeys(form.columns)), COLUMN)
        used = {name.lower() for name in (*form.columns, *_SYSTEMS, *_TOOLS)}
        used |= {name.lower() for name in names if any(each.startswith(f"{name.lower()}.") for each in used)}
        for record, place in rows:
            if not isinstance(record, dict):
                raise DataError(f"{place}: expected a record with an example")
            if self._is_chosen and field(record, form.columns[-1]) is None:
                yield Note(
                    f"{quoted(form.columns[-1])} is null or missing, so the record is left out", "record"
                )
                continue
            example = _checked(self._example(record, form, has_more, place), record)
            yield from doubts_about(example.messages, self._corpus)
            yield from _unused(record, used, example, self._is_chosen)
            yield example if example.answers else Note("no answer has a weight, so it is left out", "example")

    def example_in(self, record: dict[str, Any], place: str) -> Example:
        """For one record that stands alone."""
        return _checked(self._example(record, self._form([record], place), False, place), record)

    def _form(self, sample: list[Any], place: str) -> _Form:
        if self._prompt and self._completion:
            *paths, last = columns_of(self._prompt) + columns_of(self._completion)
            require_columns([*paths, last], sample, place)
            return _Form(prompt=tuple(paths), answer=last)
        columns = leaves(sample)
        if self.wanted and holds_messages([field(record, self.wanted) for record in sample]):
            return _Form(self.wanted)
        if not self.wanted and (form := _form_of(columns)):
            return form
        advice = None if self.wanted else advice_on_examples(columns)
        raise NotExamples(
            f"{place}: an example needs a list of `messages`, `prompt` and `completion`, or `instruction` "
            f"and `output`. The columns are: {listed(list(columns))}. "
            + (advice or 'To use others, name them on the source, as in `prompt: "{a}", completion: "{b}"`')
        )

    def _example(self, record: dict[str, Any], form: _Form, has_more: bool, place: str) -> Example:
        if form.chat:
            messages = messages_of(_required(record, form.chat, place), place, self._corpus)
            first_answer = 0
            is_pair = False
        else:
            prompt, answer = self._prompt_and_answer(record, form, place)
            is_pair = isinstance(prompt, str) and isinstance(answer, str)
            is_pair = is_pair and not (form.is_instruction or has_more)
            earlier = self._history(field(record, form.history) if form.history else None, place)
            asked = self._turns(prompt, "user", place)
            messages = [*earlier, *asked, *self._turns(answer, "assistant", place)]
            first_answer = 0 if earlier else len(asked)
        system, tools = (
            next(filter(None, (field(record, n) for n in ns)), None) for ns in (_SYSTEMS, _TOOLS)
        )
        opening = messages_of([{"role": "system", "content": system}], place, self._corpus) if system else []
        opening = [] if opening == messages[:1] else opening
        is_pair = is_pair and not (system or tools)
        tools = tools_of(tools, place)
        return Example(opening + messages, len(opening) + first_answer, is_pair, tools, place)

    def _prompt_and_answer(self, record: dict[str, Any], form: _Form, place: str) -> tuple[Any, Any]:
        if self._prompt and self._completion:
            return _rendered(self._prompt, record, place), _rendered(self._completion, record, place)
        prompt, answer = (_required(record, name, place) for name in (form.prompt[0], str(form.answer)))
        if form.is_instruction:
            parts = (require_text(field(record, name) or "", f'{place}: "{name}"') for name in form.prompt)
            prompt = "\n\n".join(part for part in parts if part.strip())
        is_number = isinstance(answer, int | float) and not isinstance(answer, bool)
        return prompt, str(answer) if is_number else answer

    def _turns(self, value: Any, role: str, place: str) -> list[Message]:
        given = value if isinstance(value, list) else [{"role": role, "content": value}]
        return messages_of(given, place, self._corpus)

    def _history(self, pairs: Any, place: str) -> list[Message]:
        """Alpaca's earlier turns: a list of questions with their answers."""
        pairs = as_list(pairs) or []
        if not isinstance(pairs, list) or not all(
            isinstance(pair, list) and len(pair) == 2 for pair in pairs
        ):
            raise DataError(f"{place}: expected its history as a list of [question, answer]")
        messages = []
        for question, answer in pairs:
            messages += self._turns(question, "user", place)
            messages += self._turns(answer, "assistant", place)
        return messages


def _required(record: dict[str, Any], name: str, place: str) -> Any:
    value = field(record, name)
    if value is None:
        raise DataError(f'{place}: the record has no "{name}"')
    return value


def _rendered(template: str, record: dict[str, Any], place: str) -> Any:
    """A template that is one column of messages gives those."""
    value = field(record, template[1:-1])
    return as_list(value) if is_chat(value) else filled(template, record, place)


def _checked(example: Example, record: dict[str, Any]) -> Example:
    place = example.place
    messages = example.messages
    if len(messages) > MAX_MESSAGES or len(example.words) > MAX_EXAMPLE_CHARS:
        raise DataError(
            f"{place}: an example has {MAX_EXAMPLE_CHARS:,} characters and {MAX_MESSAGES:,} messages "
            f"at most, and this has {len(example.words):,} and {len(messages):,}"
        )
    if not any(message["role"] == "assistant" for message in messages[example.first_answer :]):
        roles = listed(list(dict.fromkeys(message["role"] for message in messages)))
        raise DataError(
            f"{place}: the chat has no message from the assistant, so there is nothing to learn. "
            f"Its roles are: {roles}{'. For preferences, add a `dpo` section' * ('rejected' in record)}"
        )
    if example.tools or any(len(message) > 2 for message in messages):
        require_text(json.dumps([messages, example.tools], ensure_ascii=False, default=str), place)
    for name in _VERDICTS:
        if str(field(record, name)).lower() == "false":
            raise DataError(
                f'{place}: its "{name}" is false, which marks a bad answer, and every answer is learnt. '
                "Keep only the records where it is true"
            )
    return example


def _unused(record: dict[str, Any], used: set[str], example: Example, is_chosen: bool) -> Iterator[Note]:
    for name, value in record.items():
        if name.strip().lower() in used or value in (None, "", [], {}) or METADATA.fullmatch(name.strip()):
            continue
        if not _repeats(value, example) and not (is_chosen and name.lower() == "rejected"):
            yield Note(f"the field {quoted(name)} is not trained on", "record")


def _repeats(value: Any, example: Example) -> bool:
    """Data sets often hold the prompt, or the whole example as one text, a second time."""
    if not isinstance(value, str):
        return False
    texts = [message["content"].strip() for message in example.messages]
    lines = [line.strip() for text in texts for line in text.splitlines()]
    return value.strip() in texts or all(line in value for line in lines)
