"""How preparation 1 takes text and examples out of records. Runs that began with it need it unchanged."""

from collections.abc import Mapping, Sequence
from typing import Any

from raytrain.data.sources.pieces import Example, Message
from raytrain.data.sources.readers.records import NotExamples, Records, Rows, named, require_text
from raytrain.data.sources.readers.streams import MAX_EXAMPLE_CHARS, MAX_MESSAGES
from raytrain.errors import DataError

_OBVIOUS = ("text", "content")
_CHAT_FIELDS = ("messages", "conversations", "conversation")
_PAIRS = (("prompt", "completion"), ("prompt", "response"))
_ROLES = {"human": "user", "gpt": "assistant"}


class _OneByOne:
    chosen: str | None = None

    def __init__(self, wanted: str | None) -> None:
        self.wanted = wanted

    def __call__(self, record: Any, place: str) -> str | Example:
        raise NotImplementedError

    def records(self, rows: Rows, head: Sequence[Any] = ()) -> Records:
        return (self(record, place) for record, place in rows)


def _text_column(names: Sequence[str], strings: Sequence[str], wanted: str | None, place: str) -> str:
    for candidate in [wanted] if wanted else _OBVIOUS:
        found = named(candidate, names)
        if found:
            return found
    if not wanted and len(strings) == 1:
        return strings[0]
    cause = f'no column "{wanted}"' if wanted else "cannot tell which column holds the text"
    listed = ", ".join(name[:60] for name in names[:50]) or "none"
    raise DataError(f"{place}: {cause}. The columns are: {listed}. Set `column` on the source")


class RecordText(_OneByOne):
    """Takes the text out of each record, from the column that the first one decides on."""

    _column: str | None = None

    def columns(self, names: Sequence[str], strings: Sequence[str], place: str) -> list[str]:
        self._column = _text_column(names, strings, self.wanted, place)
        return [self._column]

    def __call__(self, record: Any, place: str) -> str:
        if isinstance(record, Mapping):
            if self._column is None:
                strings = [name for name, value in record.items() if isinstance(value, str)]
                self.columns(list(record), strings, place)
            if self._column not in record:
                raise DataError(f'{place}: the record has no "{self._column}"')
            record = record[self._column]
        return require_text(record, place)


class RecordExample(_OneByOne):
    """Takes the example out of each record, from the fields that the first one decides on."""

    _fields: Sequence[str] = ()

    def columns(self, names: Sequence[str], strings: Sequence[str], place: str) -> list[str]:
        texts = set(strings)
        chats = [name for name in names if name not in texts]
        options = [[self.wanted]] if self.wanted else [*([name] for name in _CHAT_FIELDS), *_PAIRS]
        for option in options:
            found = [named(name, chats if len(option) == 1 else names) for name in option]
            if all(found):
                self._fields = list(filter(None, found))
                return list(self._fields)
        listed = ", ".join(name[:60] for name in names[:50]) or "none"
        raise NotExamples(
            f"{place}: an example needs a list of `messages`, or `prompt` and `completion`. "
            f"The columns are: {listed}"
        )

    def __call__(self, record: Any, place: str) -> Example:
        example = self._example(record, place)
        chars = sum(len(text) for message in example.messages for text in message.values())
        if chars > MAX_EXAMPLE_CHARS or len(example.messages) > MAX_MESSAGES:
            raise DataError(
                f"{place}: an example has {MAX_EXAMPLE_CHARS:,} characters and {MAX_MESSAGES:,} messages "
                f"at most, and this has {chars:,} and {len(example.messages):,}"
            )
        return example

    def _example(self, record: Any, place: str) -> Example:
        if not isinstance(record, Mapping):
            raise (DataError if self._fields else NotExamples)(f"{place}: expected a record with an example")
        if not self._fields:
            self.columns(list(record), [key for key, value in record.items() if not _is_chat(value)], place)
        missing = [name for name in self._fields if name not in record]
        if missing:
            raise DataError(f'{place}: the record has no "{missing[0]}"')
        *before, last = (record[name] for name in self._fields)
        if not before:
            return _chat(_messages(last, place), 0, place)
        if isinstance(before[0], list):
            prompt = _messages(before[0], place)
            return _chat(prompt + _messages(last, place), len(prompt), place)
        texts = require_text(before[0], place), require_text(last, place)
        return Example(
            [{"role": "user", "content": texts[0]}, {"role": "assistant", "content": texts[1]}], 1, True
        )


def _is_chat(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(each, Mapping) for each in value)


def _chat(messages: list[Message], first_answer: int, place: str) -> Example:
    if not any(message["role"] == "assistant" for message in messages[first_answer:]):
        raise DataError(f"{place}: the chat has no message from the assistant, so there is nothing to learn")
    return Example(messages, first_answer, False)


def _messages(value: Any, place: str) -> list[Message]:
    if not _is_chat(value):
        raise DataError(f"{place}: expected a list of messages, each with a role and a content")
    messages = []
    for number, message in enumerate(value, start=1):
        role, content = (
            require_text(message.get(name, message.get(other)), f"{place}: the {name} of message {number}")
            for name, other in (("role", "from"), ("content", "value"))
        )
        role = role.strip().lower()
        if not role:
            raise DataError(f"{place}: message {number} has no role")
        messages.append({"role": _ROLES.get(role, role), "content": content})
    return messages
