"""The private name of transformers that chat templates need. A test calls it."""

from typing import Any


def render_chat(
    messages: list[Any],
    tools: list[Any] | None,
    template: str,
    special: dict[str, Any],
    invites_answer: bool,
    with_marks: bool,
) -> tuple[str, list[tuple[int, int]]]:
    from transformers.utils.chat_template_utils import render_jinja_template

    answer: Any = render_jinja_template(
        [messages],
        tools,
        chat_template=template,
        add_generation_prompt=invites_answer,
        return_assistant_tokens_mask=with_marks,
        **special,
    )
    return answer[0][0], answer[1][0] if with_marks else []
