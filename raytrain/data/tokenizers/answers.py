"""Where the answers of an example are in its text, and what its template leaves out.

A template is a program, so both are found by running it on changed copies of the chat.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property, lru_cache
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from raytrain.data.sources.notes import Note, quoted
from raytrain.data.sources.pieces import Example, Message
from raytrain.data.tokenizers.chat import ChatTemplate, Span
from raytrain.data.tokenizers.store import StoredTokenizer
from raytrain.data.tokenizers.text import encoder_of
from raytrain.errors import DataError

_PROBE = "\ue000"  # of Unicode's private use area, so it differs from whatever follows it
_TAG = r"<[^<>\s]{1,40}>|\[[^\[\]\s\"']{1,40}\]"
_BOOKKEEPING = ("role", "weight", "id", "tool_call_id", "type")
_TEMPLATE_ADVICE = "Set data.chat_template to one that does"
_NO_END = Note("no end token follows the answer, so the model cannot learn to stop", "example")
_EMPTY = Note("an answer is empty", "answer")
_SHORTENED = Note(
    "the chat template leaves out or changes part of an answer, such as its reasoning", "answer"
)


class AnswerFinder:
    def __init__(self, tokenizer: StoredTokenizer) -> None:
        self._template, self._has_template = ChatTemplate(tokenizer), bool(tokenizer.chat_template)
        added = encoder_of(tokenizer).backend.get_added_tokens_decoder().values()
        self._special = {token.content for token in added if token.special} | {self._template.end_token}
        longest_first = sorted({token.content for token in added}, key=len, reverse=True)
        # Texts are compared by these, so that `<|end|>` and `<|user|>` have nothing in common.
        self._units = re.compile("|".join([*map(re.escape, longest_first), _TAG, r"\w+|."]), re.DOTALL)
        self._omissions = lru_cache(maxsize=1000)(self._omissions_by_roles)

    def find(self, example: Example, notes: Counter[Note]) -> tuple[str, list[Span]]:
        """Each answer goes with what ends its turn, so that the model learns to stop."""
        answers = [example.messages[index] for index in example.answers]
        notes[_EMPTY] += sum(not (each["content"].strip() or "tool_calls" in each) for each in answers)
        try:
            return self._in_chat(example, notes) if self._has_template else self._in_pair(example)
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
        omitted = self._omitted(example)
        spans = self._marked_spans(example, whole) if self._template.marks_answers else None
        spans = spans or [self._up_to_its_end(whole, example, index) for index in example.answers]
        learnt = "".join(whole[start:end] for start, end in spans)
        for index, name in omitted:
            notes[self._omission(example, index, name)] += 1
        for index in example.answers:
            content = example.messages[index]["content"].strip()
            if content not in learnt and (index, "content") not in omitted:
                said = content.rpartition("</think>")[2].split()[-1:]
                if (
                    said
                    and said[0] not in learnt
                    and json.dumps(said[0], ensure_ascii=False)[1:-1] not in learnt
                ):
                    raise DataError(f"the chat template leaves out or changes the answer {quoted(content)}")
                notes[_SHORTENED] += not _same_words(content, learnt)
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

    def _marked_spans(self, example: Example, whole: str) -> list[Span]:
        marks = self._template.marked_answers(example.messages, example.tools)
        turns = [index for index, message in enumerate(example.messages) if message["role"] == "assistant"]
        if turns == example.answers:
            return marks
        if len(marks) == len(turns):
            return [mark for mark, index in zip(marks, turns, strict=True) if index in example.answers]
        spans = [self._span(example, whole, index) for index in example.answers]
        clipped = ((max(start, low), min(end, high)) for start, end in marks for low, high in spans)
        return [(start, end) for start, end in clipped if start < end]

    def _up_to_its_end(self, whole: str, example: Example, index: int) -> Span:
        """Some templates begin another turn after the last, asked or not."""
        start, end = self._span(example, whole, index)
        text, content = whole[start:end], example.messages[index]["content"].strip()
        rest = min((text.rpartition(token)[2] for token in self.turn_ends), key=len).lstrip()
        is_past_the_answer = len(rest) < len(text.lstrip()) and not any(
            end in content for end in self.turn_ends
        )
        return start, end - len(rest) * is_past_the_answer

    def _span(self, example: Example, whole: str, index: int) -> Span:
        """From where the prompt for this answer ends, to where the chat would end if it were the last."""
        message = example.messages[index]
        is_last = index == len(example.messages) - 1
        end = len(whole) if is_last else self._end_of(example, whole, index + 1, invites_answer=False)
        start = self._end_of(example, whole, index, invites_answer=True) if index else len(whole)
        if message["content"] and not whole.startswith(message["content"], start):
            # What is shared with the prompt may be the answer's own beginning, such as `<think>`.
            begins = self._difference(
                example, whole, index, message | {"content": _PROBE + message["content"]}
            )
            if begins is not None and (not index or whole.startswith(message["content"].strip(), begins)):
                start = min(start, begins)
        if start > end or (not index and not message["content"]):
            raise DataError(
                f"cannot tell where the chat template writes the answer {quoted(message['content'])}"
            )
        return start, end

    def _end_of(self, example: Example, whole: str, count: int, *, invites_answer: bool) -> int:
        """Where the text of the first `count` messages ends, in the text of all."""
        shorter = example._replace(messages=example.messages[:count])
        part = self._template.render(shorter.messages, example.tools, invites_answer=invites_answer)
        if whole.startswith(part):
            return len(part)
        # Earlier turns are written otherwise now. Both texts are followed from the last message's last word.
        for index in reversed(range(count)):
            changed = _with_probe(example.messages[index])
            here = self._difference(example, whole, index, changed)
            there = self._difference(shorter, part, index, changed, invites_answer=invites_answer)
            if here is not None and there is not None:
                end = here + self._shared(part[there:], whole, here)
                return (
                    end
                    if invites_answer
                    else self._with_other_ending(whole, end, part[there + end - here :], changed)
                )
        raise DataError("the chat template rewrites earlier turns so that their answers cannot be found")

    def _difference(
        self, example: Example, text: str, index: int, changed: Message, *, invites_answer: bool = False
    ) -> int | None:
        """Where the text first differs, once a message is changed."""
        messages = [*example.messages[:index], changed, *example.messages[index + 1 :]]
        other = self._template.render(messages, example.tools, invites_answer=invites_answer)
        return None if other == text else len(commonprefix([text, other]))  # noqa: RUF071

    def _shared(self, tail: str, whole: str, start: int) -> int:
        pairs = zip(self._units.finditer(tail), self._units.finditer(whole, start), strict=False)
        return sum(len(ours[0]) for ours, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))

    def _with_other_ending(self, whole: str, end: int, if_last: str, message: Message) -> int:
        """Some templates end the last turn with one special token, and the others with another."""
        ours, theirs = self._units.match(if_last), self._units.match(whole, end)
        closed_by = re.search(rf"({_TAG})\s*$", whole[max(0, end - 100) : end])
        is_open = not closed_by or ("tool_calls" in message and closed_by[1] not in self._special)
        return theirs.end() if is_open and ours and theirs and {ours[0], theirs[0]} <= self._special else end

    def _omitted(self, example: Example) -> list[tuple[int, str]]:
        """The fields that the template does not write, by message. The tools count as message -1."""
        if example.tools or any(
            message.keys() - {"role", "content", "weight"} for message in example.messages
        ):
            return self._unwritten(example)
        empty = tuple(not message["content"] for message in example.messages)
        return self._omissions(tuple(message["role"] for message in example.messages), empty)

    def _omissions_by_roles(self, roles: tuple[str, ...], empty: tuple[bool, ...]) -> list[tuple[int, str]]:
        messages = [
            {"role": role, "content": "" if e else "text"} for role, e in zip(roles, empty, strict=True)
        ]
        return self._unwritten(Example(messages, 0, False))

    def _unwritten(self, example: Example) -> list[tuple[int, str]]:
        labels: dict[str, tuple[int, str]] = {}

        def label(index: int, name: str) -> str:
            labels[text := f"Q{len(labels)}raytrainQ"] = index, name
            return text

        def labelled(index: int, name: str, value: Any) -> Any:
            is_bookkeeping = name in _BOOKKEEPING or (
                name == "name" and example.messages[index]["role"] == "tool"
            )
            if is_bookkeeping or value in ("", [], {}):
                return value
            if name == "tool_calls":
                return [_renamed(call, label(index, name)) for call in value]
            return f"{value}{label(index, name)}" if isinstance(value, str) else label(index, name)

        messages = [
            {name: labelled(index, name, value) for name, value in message.items()}
            for index, message in enumerate(example.messages)
        ]
        tools = example.tools and [_renamed(tool, label(-1, "tools")) for tool in example.tools]
        try:
            written = set(re.findall(r"Q\d+raytrainQ", self._template.render(messages, tools)))
        except DataError:  # it checks the fields, so it reads them
            return []
        return list(dict.fromkeys(place for text, place in labels.items() if text not in written))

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
        ends, inside = list[str](), set[str]()
        for example in _probes():
            with suppress(DataError):  # not every template takes tools
                example, whole = self._rendered(example)
                for index in example.answers:
                    start, end = self._span(example, whole, index)
                    units = self._units.findall(whole, start, end)
                    last = max((i for i, unit in enumerate(units) if "raytrain" in unit), default=None)
                    if last is None:
                        continue
                    inside |= set(units[:last])
                    closing = [unit for unit in units[last:] if unit in self._special]
                    ends += closing[-1:] if "tool_calls" in example.messages[index] else closing[:1]
        return [end for end in dict.fromkeys(ends) if end not in inside]


def turn_end_ids(tokenizer: StoredTokenizer) -> list[int]:
    ids = map(encoder_of(tokenizer).backend.token_to_id, AnswerFinder(tokenizer).turn_ends)
    return [each for each in ids if each is not None]


def _probes() -> Iterator[Example]:
    question, answer = {"role": "user", "content": "a"}, {"role": "assistant", "content": "raytrain"}
    function = {"name": "f", "description": "f", "parameters": {"type": "object", "properties": {}}}
    call = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"a": "raytrain"}}}
    yield Example([question, answer, question, answer], 0, False)
    yield Example([question, answer | {"reasoning_content": "b", "thinking": "b"}], 0, False)
    calling = {"role": "assistant", "content": "", "tool_calls": [call]}
    yield Example([question, calling], 0, False, [{"type": "function", "function": function}])


def _renamed(call_or_tool: dict[str, Any], suffix: str) -> dict[str, Any]:
    function = call_or_tool.get("function")
    if not isinstance(function, dict):
        return call_or_tool | {"description": suffix}
    return call_or_tool | {"function": function | {"name": f"{function.get('name')}{suffix}"}}


def _with_probe(message: Message) -> Message:
    if calls := message.get("tool_calls"):
        return message | {"tool_calls": [*calls[:-1], _renamed(calls[-1], _PROBE)]}
    return message | {"content": message["content"].rstrip() + _PROBE}


def _with_arguments_as_text(message: Message) -> Message:
    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return (
        message | {"tool_calls": list(map(as_text, message["tool_calls"]))}
        if "tool_calls" in message
        else message
    )


def _same_words(content: str, learnt: str) -> bool:
    """Templates put line breaks of their own around the reasoning."""
    return "".join(content.replace("<think>", "").split()) in "".join(learnt.replace("<think>", "").split())
