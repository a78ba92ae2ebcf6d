"""The private name of transformers that chat templates need. A test calls it."""

from typing import Any


def render_chat(messages: list[Any], template: str, invites_answer: bool, special: dict[str, Any]) -> str:
    from transformers.utils.chat_template_utils import render_jinja_template

    rendered = render_jinja_template(
        [messages], chat_template=template, add_generation_prompt=invites_answer, **special
    )
    return str(rendered[0][0])
