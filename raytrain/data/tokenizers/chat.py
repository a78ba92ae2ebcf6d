"""An example as text, through the tokenizer's template, with the places of its answers."""

import json
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from os.path import commonprefix
from types import FrameType
from typing import Any

from raytrain.data.sources.pieces import Example, Message
from raytrain.data.tokenizers.compat import render_chat
from raytrain.data.tokenizers.store import StoredTokenizer
from raytrain.errors import DataError

# For a tokenizer that brings none. It needs no new token, so it suits any model.
DEFAULT_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
MAX_TEMPLATE_SECONDS, MAX_RENDERED_CHARS = 5, 5_000_000  # for one chat
Span = tuple[int, int]


class Renderer:
    def __init__(self, tokenizer: StoredTokenizer) -> None:
        self._template = tokenizer.chat_template
        config = json.loads(tokenizer.files["tokenizer_config.json"])
        self._special: dict[str, Any] = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }

    def __call__(self, example: Example) -> tuple[str, list[Span]]:
        messages = example.messages
        if example.is_pair and not self._template:
            prompt, completion = (message["content"] for message in messages)
            whole = prompt + completion + self._special["eos_token"]
            return whole, [(len(prompt), len(whole))]
        whole = self._render(messages, False)
        answers = (
            i for i in range(example.first_answer, len(messages)) if messages[i]["role"] == "assistant"
        )
        return whole, [self._span_of_last(messages[: index + 1], whole) for index in answers]

    def _span_of_last(self, messages: Sequence[Message], whole: str) -> Span:
        """With what ends its turn, so that the model learns to stop."""
        before = self._render(messages[:-1], True) if len(messages) > 1 else ""
        through = self._render(messages, False)
        if before and whole.startswith(through) and through.startswith(before):
            return len(before), len(through)
        # Some templates write a turn differently once another follows it.
        content = messages[-1]["content"].rpartition("</think>")[2].strip()
        start = whole.find(content, _shared_length(before, whole))
        if start < 0:
            raise DataError(f'the chat template leaves out or changes the answer "{content[:60]}"')
        end = start + len(content)
        closing = through[through.rfind(content) + len(content) :]
        return start, end + _shared_length(closing, whole[end:])

    def _render(self, messages: Sequence[Message], invites_answer: bool) -> str:
        try:
            with _template_limits():
                return render_chat(
                    list(messages), self._template or DEFAULT_TEMPLATE, invites_answer, self._special
                )
        except Exception as error:  # a template can raise anything
            start = messages[0]["content"][:60]
            raise DataError(f'the chat template fails on the chat that begins "{start}": {error}') from None


@contextmanager
def _template_limits() -> Iterator[None]:
    """Jinja's sandbox has none, and a signal reaches only the main thread. So the template is traced."""
    began, steps, chars = time.thread_time(), 0, 0

    def on_step(frame: FrameType, event: str, value: object) -> Any:
        nonlocal steps, chars
        steps += 1
        if steps % 256 == 0 and time.thread_time() - began > MAX_TEMPLATE_SECONDS:
            raise DataError(f"it runs for more than {MAX_TEMPLATE_SECONDS} seconds")
        if isinstance(value, str) and frame.f_code.co_name == "root":  # which yields the output
            chars += len(value)
            if chars > MAX_RENDERED_CHARS:
                raise DataError(f"it writes more than {MAX_RENDERED_CHARS:,} characters")
        return on_step

    previous = sys.gettrace()
    sys.settrace(lambda frame, *_: on_step if frame.f_code.co_filename == "<template>" else None)
    try:
        yield
    finally:
        sys.settrace(previous)


def _shared_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071  (by characters, as meant)
