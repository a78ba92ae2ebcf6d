"""Where an answer is in a chat's text. That is found by running the template on changed copies."""

import re
from itertools import takewhile
from os.path import commonprefix
from typing import Any

from raytrain.data.sources.notes import quoted
from raytrain.data.sources.pieces import Example, Message
from raytrain.data.tokenizers.chat import ChatTemplate, Span
from raytrain.data.tokenizers.store import StoredTokenizer
from raytrain.data.tokenizers.text import encoder_of
from raytrain.errors import DataError

_PROBE = "\ue000"  # of Unicode's private use area, so it differs from whatever follows it
_TAG = r"<[^<>\s]{1,40}>|\[[^\[\]\s\"']{1,40}\]"


class SpanFinder:
    def __init__(self, tokenizer: StoredTokenizer, template: ChatTemplate) -> None:
        self._template = template
        added = encoder_of(tokenizer).backend.get_added_tokens_decoder().values()
        self.special = {token.content for token in added if token.special} | {self._template.end_token}
        longest_first = sorted({token.content for token in added}, key=len, reverse=True)
        # Texts are compared by these, so that `<|end|>` and `<|user|>` have nothing in common.
        self.units = re.compile("|".join([*map(re.escape, longest_first), _TAG, r"\w+|."]), re.DOTALL)

    def marked(self, example: Example, whole: str) -> list[Span]:
        """Those of the template's `{% generation %}` blocks that are in answers to be learnt."""
        marks = self._template.marked_answers(example.messages, example.tools)
        turns = [index for index, message in enumerate(example.messages) if message["role"] == "assistant"]
        if turns == example.answers:
            return marks
        if len(marks) == len(turns):
            return [mark for mark, index in zip(marks, turns, strict=True) if index in example.answers]
        spans = [self.of_answer(example, whole, index) for index in example.answers]
        clipped = ((max(start, low), min(end, high)) for start, end in marks for low, high in spans)
        return [(start, end) for start, end in clipped if start < end]

    def of_answer(self, example: Example, whole: str, index: int) -> Span:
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
        pairs = zip(self.units.finditer(tail), self.units.finditer(whole, start), strict=False)
        return sum(len(ours[0]) for ours, _ in takewhile(lambda pair: pair[0][0] == pair[1][0], pairs))

    def _with_other_ending(self, whole: str, end: int, if_last: str, message: Message) -> int:
        """Some templates end the last turn with one special token, and the others with another."""
        ours = self.units.match(if_last)
        theirs = self.units.match(whole, end)
        closed_by = re.search(rf"({_TAG})\s*$", whole[max(0, end - 100) : end])
        is_open = not closed_by or ("tool_calls" in message and closed_by[1] not in self.special)
        return theirs.end() if is_open and ours and theirs and {ours[0], theirs[0]} <= self.special else end


def renamed(call_or_tool: dict[str, Any], suffix: str) -> dict[str, Any]:
    function = call_or_tool.get("function")
    if not isinstance(function, dict):
        return call_or_tool | {"description": suffix}
    return call_or_tool | {"function": function | {"name": f"{function.get('name')}{suffix}"}}


def _with_probe(message: Message) -> Message:
    calls = message.get("tool_calls")
    if calls:
        return message | {"tool_calls": [*calls[:-1], renamed(calls[-1], _PROBE)]}
    return message | {"content": message["content"].rstrip() + _PROBE}
