"""How preparation 1 finds the answers in a chat. Runs that began with it need it unchanged."""

from collections.abc import Sequence
from os.path import commonprefix

from raytrain.data.sources.pieces import Example, Message
from raytrain.data.tokenizers.chat import ChatTemplate, Span
from raytrain.data.tokenizers.store import StoredTokenizer
from raytrain.errors import DataError


class Renderer:
    def __init__(self, tokenizer: StoredTokenizer) -> None:
        self._has_template = bool(tokenizer.chat_template)
        self._template = ChatTemplate(tokenizer)

    def __call__(self, example: Example) -> tuple[str, list[Span]]:
        messages = example.messages
        if example.is_pair and not self._has_template:
            prompt, completion = (message["content"] for message in messages)
            whole = prompt + completion + self._template.end_token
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
        return self._template.render(messages, invites_answer=invites_answer)


def _shared_length(first: str, second: str) -> int:
    return len(commonprefix([first, second]))  # noqa: RUF071  (by characters, as meant)
