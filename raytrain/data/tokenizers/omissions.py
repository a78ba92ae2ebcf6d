"""Which fields of a chat its template does not write. Each gets a label, which is then looked for."""

import re
from functools import lru_cache
from typing import Any

from raytrain.data.sources.pieces import Example
from raytrain.data.tokenizers.chat import ChatTemplate
from raytrain.data.tokenizers.spans import renamed
from raytrain.errors import DataError

_BOOKKEEPING = ("role", "weight", "id", "tool_call_id", "type")


class Omissions:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template
        self._known = lru_cache(maxsize=1000)(self._by_roles)

    def of(self, example: Example) -> list[tuple[int, str]]:
        """The fields that the template does not write, by message. The tools count as message -1."""
        if example.tools or any(
            message.keys() - {"role", "content", "weight"} for message in example.messages
        ):
            return self._unwritten(example)
        empty = tuple(not message["content"] for message in example.messages)
        return self._known(tuple(message["role"] for message in example.messages), empty)

    def _by_roles(self, roles: tuple[str, ...], empty: tuple[bool, ...]) -> list[tuple[int, str]]:
        messages = [
            {"role": role, "content": "" if e else "text"} for role, e in zip(roles, empty, strict=True)
        ]
        return self._unwritten(Example(messages, 0, False))

    def _unwritten(self, example: Example) -> list[tuple[int, str]]:
        labels: dict[str, tuple[int, str]] = {}

        def label(index: int, name: str) -> str:
            text = f"Q{len(labels)}raytrainQ"
            labels[text] = index, name
            return text

        def labelled(index: int, name: str, value: Any) -> Any:
            is_bookkeeping = name in _BOOKKEEPING or (
                name == "name" and example.messages[index]["role"] == "tool"
            )
            if is_bookkeeping or value in ("", [], {}):
                return value
            if name == "tool_calls":
                return [renamed(call, label(index, name)) for call in value]
            return f"{value}{label(index, name)}" if isinstance(value, str) else label(index, name)

        messages = [
            {name: labelled(index, name, value) for name, value in message.items()}
            for index, message in enumerate(example.messages)
        ]
        tools = example.tools and [renamed(tool, label(-1, "tools")) for tool in example.tools]
        try:
            written = set(re.findall(r"Q\d+raytrainQ", self._template.render(messages, tools)))
        except DataError:  # it checks the fields, so it reads them
            return []
        return list(dict.fromkeys(place for text, place in labels.items() if text not in written))
