"""Messages in OpenAI's and ShareGPT's forms, brought to the form that chat templates take."""

import json
from collections.abc import Iterator
from typing import Any

from raytrain.data.sources.notes import Note, quoted
from raytrain.data.sources.pieces import Message
from raytrain.data.sources.readers.records import require_text
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError

_KNOWN_ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")
_CALLING_ROLES = ("function_call", "tool_call")
_ROLES = {"human": "user", "gpt": "assistant"} | dict.fromkeys(_CALLING_ROLES, "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "tool_response"), "tool")
_TEXT_PARTS = ("text", "input_text", "output_text")
_TEXT_FIELDS = ("text", "value", "content")  # of a part, as OpenAI, LLaMA-Factory and torchtune name it
_WEIGHT_FIELDS = ("loss_weight", "loss", "train")  # other trainers' names for a message's `weight`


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


def messages_of(value: Any, place: str, corpus: Corpus) -> list[Message]:
    value = as_list(value)
    if not isinstance(value, list) or not all(isinstance(each, dict) for each in value):
        raise DataError(f"{place}: expected a list of messages, each with a role and a content")
    numbered = enumerate(value, start=1)
    return [_message(given, place, f"message {number}", corpus) for number, given in numbered]


def doubts_about(messages: list[Message], corpus: Corpus) -> Iterator[Note]:
    for message in messages:
        if message["role"] not in _KNOWN_ROLES and corpus.preparation < 3:
            yield Note(f"the role {quoted(message['role'])} is unknown, so it has no loss", "message")
        elif message["role"] != "assistant" and message.get("weight"):
            yield Note("only the assistant's messages have a loss, whatever another's weight", "message")


def _message(given: dict[str, Any], place: str, which: str, corpus: Corpus) -> Message:
    fields = {name: value for name, value in given.items() if value is not None}
    role = require_text(
        fields.pop("role" if "role" in fields else "from", None), f"{place}: the role of {which}"
    )
    role = role.strip().lower()
    if not role:
        raise DataError(f"{place}: {which} has no role")
    if corpus.preparation > 2:
        role = _known_role(role, corpus.roles or {}, f"{place}: {which}")
        _unify_weight(fields, f"{place}: {which}")
    content = fields.pop("content" if "content" in fields else "value", None)
    calls = fields.pop("tool_calls", None) or fields.pop("function_call", None)
    if role in _CALLING_ROLES and not calls:
        calls = content
        content = None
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
    if content is None and calls:
        content = ""
    text = _text(content, f"{place}: the content of {which}", corpus.preparation)
    return {"role": role, "content": text, **fields}


def _known_role(role: str, renamed: dict[str, str], place: str) -> str:
    """An unknown role may be the one that answers, and would then be learnt by nobody."""
    for name, meaning in renamed.items():
        if name.strip().lower() == role:
            return meaning.strip().lower()
    if role not in _KNOWN_ROLES and role not in _ROLES:
        raise DataError(
            f"{place} has the unknown role {quoted(role)}. Say what it stands for on the source, as in "
            f"`roles: {{{quoted(role)}: assistant}}`. The known ones are {', '.join(_KNOWN_ROLES[:-1])}"
        )
    return role


def _unify_weight(fields: dict[str, Any], place: str) -> None:
    weights = [fields.pop(name) for name in ("weight", *_WEIGHT_FIELDS) if name in fields]
    if isinstance(fields.get("masked"), bool):
        weights.append(not fields.pop("masked"))
    if any(weight != weights[0] for weight in weights):
        raise DataError(f"{place} has several fields that say whether it is learnt, and they disagree")
    if weights:
        fields["weight"] = weights[0]


def _is_parts(content: Any) -> bool:
    return isinstance(content, list) and all(isinstance(part, dict) and "type" in part for part in content)


def _text(content: Any, place: str, preparation: int) -> str:
    if not isinstance(content, list):
        return require_text(content, place)
    texts = []
    for part in content:
        if isinstance(part, dict) and part.get("type", "text") not in _TEXT_PARTS:
            raise DataError(
                f"{place}: it has a part of the type {quoted(str(part['type']))}; only text is trained"
            )
        if isinstance(part, dict):
            part = _text_of_part(part, place) if preparation > 2 else part.get("text")
        texts.append(require_text(part, place))
    return "".join(texts)


def _text_of_part(part: dict[str, Any], place: str) -> Any:
    if any(part.get(name) not in (None, 1) for name in ("weight", *_WEIGHT_FIELDS)):
        raise DataError(f"{place}: a part has a weight of its own, and only a whole message can have one")
    for name in _TEXT_FIELDS:
        if part.get(name) is not None:
            return part[name]
    raise DataError(f"{place}: a part has none of the fields {', '.join(_TEXT_FIELDS)}")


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
