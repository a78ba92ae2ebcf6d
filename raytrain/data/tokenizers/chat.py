"""A tokenizer's chat template, run within limits."""

import json
import re
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import FrameType
from typing import Any

from raytrain.data.sources.notes import quoted
from raytrain.data.sources.pieces import Message
from raytrain.data.tokenizers.compat import render_chat
from raytrain.data.tokenizers.store import TURN_END, TURN_START, StoredTokenizer, has_reserved_tokens
from raytrain.data.tokenizers.text import encoder_of
from raytrain.errors import DataError

# For a tokenizer that brings none. It needs no new token, so it suits any model.
DEFAULT_TEMPLATE = (
    "{% for message in messages %}{{ message.role | capitalize }}:\n{{ message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}Assistant:\n{% endif %}"
)
# ChatML, for a tokenizer that raytrain trained.
TURNS_TEMPLATE = (
    f"{{% for message in messages %}}{TURN_START}{{{{ message.role }}}}\n"
    f"{{{{ message.content }}}}{TURN_END}\n{{% endfor %}}"
    f"{{% if add_generation_prompt %}}{TURN_START}assistant\n{{% endif %}}"
)
MAX_TEMPLATE_SECONDS, MAX_RENDERED_CHARS = 5, 5_000_000  # for one chat
Span = tuple[int, int]


def default_template(tokenizer: StoredTokenizer) -> str:
    """It begins with the tokens that the tokenizer puts before any text."""
    encoder = encoder_of(tokenizer)
    if has_reserved_tokens(encoder.backend):
        return TURNS_TEMPLATE
    leading = "".join(map(encoder.token, encoder.leading_ids))
    return f"{{{{ {json.dumps(leading)} }}}}{DEFAULT_TEMPLATE}" if leading else DEFAULT_TEMPLATE


class ChatTemplate:
    def __init__(self, tokenizer: StoredTokenizer) -> None:
        self._text = tokenizer.chat_template or DEFAULT_TEMPLATE
        config = json.loads(tokenizer.files["tokenizer_config.json"])
        self._special: dict[str, Any] = {
            name: value["content"] if isinstance(value, dict) else value
            for name, value in config.items()
            if name.endswith("_token") and isinstance(value, str | dict)
        }
        self.end_token: str = self._special["eos_token"]
        self.marks_answers = re.search(r"\{%-?\s*generation\s*-?%\}", self._text) is not None

    def render(
        self, messages: Sequence[Message], tools: list[Any] | None = None, *, invites_answer: bool = False
    ) -> str:
        return self._render(messages, tools, invites_answer, False)[0]

    def marked_answers(self, messages: Sequence[Message], tools: list[Any] | None) -> list[Span]:
        """What stands in the template's `{% generation %}` blocks."""
        return self._render(messages, tools, False, True)[1]

    def _render(
        self, messages: Sequence[Message], tools: list[Any] | None, invites_answer: bool, with_marks: bool
    ) -> tuple[str, list[Span]]:
        try:
            with _template_limits():
                return render_chat(
                    list(messages), tools, self._text, self._special, invites_answer, with_marks
                )
        except Exception as error:  # a template can raise anything
            start = quoted(messages[0]["content"] if messages else "")
            raise DataError(f"the chat template fails on the chat that begins {start}: {error}") from None


def template_in(folder: Path) -> ChatTemplate | None:
    """That of an export, if it has one."""
    names = ("chat_template.jinja", "tokenizer_config.json")
    if not (folder / names[0]).exists():
        return None
    files = {name: (folder / name).read_text(encoding="utf-8") for name in names}
    return ChatTemplate(StoredTokenizer(files, size=0, eos_id=0))


@contextmanager
def _template_limits() -> Iterator[None]:
    """Jinja's sandbox has none, and a signal reaches only the main thread. So the template is traced."""
    began = time.thread_time()
    steps = 0
    chars = 0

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
