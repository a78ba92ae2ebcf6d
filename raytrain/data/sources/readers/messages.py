"""Messages in OpenAI's and ShareGPT's forms, brought to the form that chat templates take."""

import json
from collections.abc import Iterator
from typing import Any

from raytrain.data.sources.notes import Note, quoted
from raytrain.data.sources.pieces import Message
from raytrain.data.sources.readers.records import require_text
from raytrain.errors import DataError

_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {"human": "user", "gpt": "assistant"} | dict.fromkeys(_CALLING_ROLES, "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")


def as_list(value: Any) -> Any:
    """A table's cell holds a list as JSON."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        try:
            return json.loads(value)
        except (ValueError, RecursionError):
            pass
    return value


def is_chat(value: Any) -> bool:
    value = as_list(value)
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or {"from", "value"} <= first.keys())


def messages_of(value: Any, place: str) -> list[Message]:
    value = as_list(value)
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise DataError(f"{place}: expected a list of messages, each with a role and a content")
    return [_message(given, place, f"message {number}") for number, given in enumerate(value, start=1)]


def doubts_about(messages: list[Message]) -> Iterator[Note]:
    for message in messages:
        if message["role"] not in _KNOWN_ROLES:
            yield Note(f"the role {quoted(message['role'])} is unknown, so it has no loss", "message")
        elif message["role"] != "assistant" and message.get("weight"):
            yield Note("only the assistant's messages have a loss, whatever another's weight", "message")


def _message(given: dict[str, Any], place: str, which: str) -> Message:
    fields = {name: value for name, value in given.items() if value is not None}
    role = require_text(
        fields.pop("role" if "role" in fields else "from", None), f"{place}: the role of {which}"
    )
    if not (role := role.strip().lower()):
        raise DataError(f"{place}: {which} has no role")
    content = fields.pop("content" if "content" in fields else "value", None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if role in _CALLING_ROLES and not calls:
        calls, content = content, None
    if calls:
        calls = _parsed(calls, f"{place}: the tool call of {which}")
        calls = calls if isinstance(calls, list) else [calls]
        fields["tool_calls"] = [_tool_call(call, f"{place}: the tool call of {which}") for call in calls]
    if "weight" in fields and fields["weight"] not in (0, 1):
        raise DataError(
            f"{place}: the weight of {which} is {quoted(str(fields['weight']))}, and must be 0 or 1"
        )
    role = _ROLES.get(role, role)
    if role == "tool" and isinstance(content, dict | int | float | list) and not _is_parts(content):
        content = json.dumps(content, ensure_ascii=False)
    text = _text("" if content is None and calls else content, f"{place}: the content of {which}")
    return {"role": role, "content": text, **fields}


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _text(content: Any, place: str) -> str:
    if not isinstance(content, list):
        return require_text(content, place)
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type", "text") not in _TEXT_PARTS:
            raise DataError(
                f"{place}: it has a part of the type {quoted(str(part['type']))}; only text is trained"
            )
        texts.append(require_text(part.get("text") if isinstance(part, dict) else part, place))
    return "".join(texts)


def _tool_call(call: Any, place: str) -> dict[str, Any]:
    """OpenAI writes the arguments as JSON text, which a template would put in quotes a second time."""
    outer = call if isinstance(call, dict) and "function" in call else {"function": call}
    function = outer["function"]
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise DataError(f"{place}: expected a function's name and its arguments")
    arguments = _parsed(function.get("arguments", function.get("parameters")) or {}, place)
    return {"type": "function", **outer, "function": function | {"arguments": arguments}}


def tools_of(value: Any, place: str) -> list[Any] | None:
    """ShareGPT's are JSON text, and lack the wrapper that OpenAI's have."""
    tools = _parsed(value or [], f"{place}: its tools")
    tools = [_parsed(each, f"{place}: its tools") for each in (tools if isinstance(tools, list) else [tools])]
    if not all(isinstance(tool, dict) for tool in tools):
        raise DataError(f"{place}: its tools are not a list of JSON schemas")
    return [{"type": "function", "function": each} if "name" in each else each for each in tools] or None


def _parsed(value: Any, place: str) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError) as error:
        raise DataError(f"{place}: not valid JSON: {error}") from None
