"""An example as text, with the places of its answers. What its template loses is refused or counted."""

import json
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any

from raytrain.data.sources.notes import Note, quoted
from raytrain.data.sources.pieces import Example, Message
from raytrain.data.tokenizers.chat import ChatTemplate, Span
from raytrain.data.tokenizers.omissions import Omissions
from raytrain.data.tokenizers.spans import SpanFinder
from raytrain.data.tokenizers.store import StoredTokenizer
from raytrain.data.tokenizers.text import encoder_of
from raytrain.errors import DataError

_TEMPLATE_ADVICE = "Set data.chat_template to one that does"
_NO_END = Note("no end token follows the answer, so the model cannot learn to stop", "example")
_EMPTY = Note("an answer is empty", "answer")
_SHORTENED = Note(
    "the chat template leaves out or changes part of an answer, such as its reasoning", "answer"
)


class AnswerFinder:
    def __init__(self, tokenizer: StoredTokenizer) -> None:
        self._template = ChatTemplate(tokenizer)
        self._has_template = bool(tokenizer.chat_template)
        self._spans = SpanFinder(tokenizer, self._template)
        self._omissions = Omissions(self._template)

    def find(self, example: Example, notes: Counter[Note]) -> tuple[str, list[Span]]:
        """Each answer goes with what ends its turn, so that the model learns to stop."""
        answers = [example.messages[index] for index in example.answers]
        notes[_EMPTY] += sum(not (each["content"].strip() or "tool_calls" in each) for each in answers)
        try:
            if self._has_template and not example.is_verbatim:
                return self._in_chat(example, notes)
            return self._in_pair(example)
        except DataError as error:
            raise DataError(f"{example.place}: {error}" if example.place else str(error)) from None

    def _in_pair(self, example: Example) -> tuple[str, list[Span]]:
        if not example.is_pair:
            raise DataError("this is a chat among plain prompts and completions: set data.chat_template")
        prompt, completion = (message["content"] for message in example.messages)
        end = self._template.end_token
        whole = prompt + completion + ("" if completion.rstrip().endswith(end) else end)
        return whole, [(len(prompt), len(whole))]

    def _in_chat(self, example: Example, notes: Counter[Note]) -> tuple[str, list[Span]]:
        example, whole = self._rendered(example._replace(messages=list(map(self._unended, example.messages))))
        omitted = self._omissions.of(example)
        spans = self._spans.marked(example, whole) if self._template.marks_answers else None
        spans = spans or [self._up_to_its_end(whole, example, index) for index in example.answers]
        learnt = "".join(whole[start:end] for start, end in spans)
        for index, name in omitted:
            notes[self._omission(example, index, name)] += 1
        for index in example.answers:
            notes[_SHORTENED] += (index, "content") not in omitted and _is_shortened(
                example.messages[index], learnt
            )
        notes[_NO_END] += not any(token in learnt for token in self.turn_ends)
        return whole, spans

    def _unended(self, message: Message) -> Message:
        """The template ends each turn, so an answer's own end token would be a second one."""
        content = message["content"].rstrip()
        if message["role"] == "assistant" and self._ends_written and content.endswith(self.turn_ends):
            end = next(token for token in self.turn_ends if content.endswith(token))
            return message | {"content": content.removesuffix(end)}
        return message

    def _rendered(self, example: Example) -> tuple[Example, str]:
        try:
            return example, self._template.render(example.messages, example.tools)
        except DataError:
            if not any("tool_calls" in message for message in example.messages):
                raise
            with suppress(DataError):  # a few templates take a call's arguments only as JSON text
                example = example._replace(messages=list(map(_with_arguments_as_text, example.messages)))
                return example, self._template.render(example.messages, example.tools)
            raise

    def _up_to_its_end(self, whole: str, example: Example, index: int) -> Span:
        """Some templates begin another turn after the last, asked or not."""
        start, end = self._spans.of_answer(example, whole, index)
        text = whole[start:end]
        content = example.messages[index]["content"].strip()
        rest = min((text.rpartition(token)[2] for token in self.turn_ends), key=len).lstrip()
        is_past_the_answer = len(rest) < len(text.lstrip()) and not any(
            end in content for end in self.turn_ends
        )
        return start, end - len(rest) * is_past_the_answer

    @staticmethod
    def _omission(example: Example, index: int, name: str) -> Note:
        if index < 0:
            return Note("the chat template does not write the tools", "example")
        message = example.messages[index]
        if name == "tool_calls":
            raise DataError(f"the chat template does not write this tool call. {_TEMPLATE_ADVICE}")
        if name == "content" and index in example.answers and "tool_calls" not in message:
            raise DataError(
                f"the chat template leaves out or changes the answer {quoted(message['content'])}"
            )
        what = f"the {quoted(name)} of a message from {quoted(message['role'])}"
        return Note(f"the chat template leaves out {what}", "message")

    @cached_property
    def turn_ends(self) -> tuple[str, ...]:
        """The special tokens at which generating must stop."""
        return tuple(dict.fromkeys([*self._ends_written, self._template.end_token]))

    @cached_property
    def _ends_written(self) -> list[str]:
        ends = list[str]()
        inside = set[str]()
        for example in _probes():
            with suppress(DataError):  # not every template takes tools
                example, whole = self._rendered(example)
                for index in example.answers:
                    start, end = self._spans.of_answer(example, whole, index)
                    units = self._spans.units.findall(whole, start, end)
                    last = max((i for i, unit in enumerate(units) if "raytrain" in unit), default=None)
                    if last is None:
                        continue
                    inside |= set(units[:last])
                    closing = [unit for unit in units[last:] if unit in self._spans.special]
                    ends += closing[-1:] if "tool_calls" in example.messages[index] else closing[:1]
        return [end for end in dict.fromkeys(ends) if end not in inside]


@lru_cache(maxsize=2)
def finder_of(tokenizer: StoredTokenizer) -> AnswerFinder:
    return AnswerFinder(tokenizer)


def turn_end_ids(tokenizer: StoredTokenizer) -> list[int]:
    ids = map(encoder_of(tokenizer).backend.token_to_id, finder_of(tokenizer).turn_ends)
    return [each for each in ids if each is not None]


def _probes() -> Iterator[Example]:
    question = {"role": "user", "content": "a"}
    answer = {"role": "assistant", "content": "raytrain"}
    function = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": "raytrain"}}}
    yield Example([question, answer, question, answer], 0, False)
    yield Example([question, answer | {"reasoning_content": "b", "thinking": "b"}], 0, False)
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    yield Example([question, calling], 0, False, [{"type": "function", "function": function}])


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return (
        message | {"tool_calls": list(map(as_text, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )


def _is_shortened(answer: Message, learnt: str) -> bool:
    """Raises if not even its last word is learnt."""
    content = answer["content"].strip()
    if content in learnt:
        return False
    for word in content.rpartition("</think>")[2].split()[-1:]:
        if word not in learnt and json.dumps(word, ensure_ascii=False)[1:-1] not in learnt:
            raise DataError(f"the chat template leaves out or changes the answer {quoted(content)}")
    # Templates put tags and line breaks of their own around the reasoning.
    wanted, found = ("".join(text.replace("<think>", "").split()) for text in (content, learnt))
    return wanted not in found
