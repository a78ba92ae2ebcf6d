"""The inference process's replies in OpenAI's form: whole, or as server-sent events."""

import secrets
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from raytrain.store.columns import to_json
from raytrain.types.inference import AnswerEnd, Reply, ScoredToken
from raytrain.utils.formatting import storable


class Part(NamedTuple):
    prompt: int  # its index in the request
    reply: Reply


class AnswerWriter:
    def __init__(self, model: str, *, is_chat: bool, has_logprobs: bool) -> None:
        self._is_chat = is_chat
        self._has_logprobs = has_logprobs
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, parts: Sequence[Part]) -> dict[str, Any]:
        by_prompt = defaultdict[int, list[Reply]](list)
        for part in parts:
            by_prompt[part.prompt].append(part.reply)
        choices = []
        for index, replies in by_prompt.items():
            text = "".join(reply.text for reply in replies)
            tokens = [token for reply in replies for token in reply.tokens]
            choices.append(
                self._choice(Part(index, Reply(text, replies[-1].ending, tokens=tokens)), "message")
            )
        endings = [part.reply.ending for part in parts if part.reply.ending]
        return self._body(choices, "chat.completion") | _usage(endings)

    async def events(self, first: Part, rest: AsyncIterator[Part], has_usage: bool) -> AsyncIterator[str]:
        endings = [first.reply.ending]
        try:
            yield self._event([self._choice(first, "delta")])
            async for part in rest:
                reply = part.reply
                if reply.ending:
                    endings.append(reply.ending)
                if reply.text or reply.tokens or reply.ending:
                    yield self._event([self._choice(part, "delta", has_role=False)])
        except Exception as error:  # The status has been sent.
            yield f"data: {to_json({'error': {'message': storable(str(error))}})}\n\n"
            return
        if has_usage:
            yield self._event([], **_usage([ending for ending in endings if ending]))
        yield "data: [DONE]\n\n"

    def _event(self, choices: list[dict[str, Any]], **more: Any) -> str:
        return f"data: {to_json(self._body(choices, 'chat.completion.chunk') | more)}\n\n"

    def _body(self, choices: list[dict[str, Any]], chat_object: str) -> dict[str, Any]:
        return self._head | {
            "object": chat_object if self._is_chat else "text_completion",
            "choices": choices,
        }

    def _choice(self, part: Part, key: str, *, has_role: bool = True) -> dict[str, Any]:
        reply = part.reply
        logprobs = _chat_logprobs if self._is_chat else _text_logprobs
        choice = {
            "index": part.prompt,
            "finish_reason": reply.ending and reply.ending.reason,
            "logprobs": logprobs(reply.tokens) if self._has_logprobs else None,
        }
        if not self._is_chat:
            return choice | {"text": reply.text}
        role = {"role": "assistant"} if has_role else {}
        return choice | {key: role | {"content": reply.text}}


def _text_logprobs(tokens: Sequence[ScoredToken]) -> dict[str, Any]:
    def with_itself(token: ScoredToken) -> dict[str, float | None] | None:
        if token.likeliest is None:
            return None
        by_text: dict[str, float | None] = {}
        for text, logprob in [*token.likeliest, (token.text, token.logprob)]:
            by_text.setdefault(text, logprob)  # Of two tokens that read alike, the likelier stays.
        return by_text

    return {
        "tokens": [token.text for token in tokens],
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [with_itself(token) for token in tokens],
        "text_offset": [token.offset for token in tokens],
    }


def _chat_logprobs(tokens: Sequence[ScoredToken]) -> dict[str, Any]:
    def entry(text: str, logprob: float | None) -> dict[str, Any]:
        return {"token": text, "logprob": logprob, "bytes": None}

    content = [
        entry(token.text, token.logprob) | {"top_logprobs": [entry(*each) for each in token.likeliest or ()]}
        for token in tokens
    ]
    return {"content": content, "refusal": None}


def _usage(endings: Sequence[AnswerEnd]) -> dict[str, Any]:
    names = ("prompt_tokens", "completion_tokens", "truncated_tokens")
    counts = {name: sum(getattr(ending, name) for ending in endings) for name in names}
    return {"usage": counts | {"total_tokens": counts["prompt_tokens"] + counts["completion_tokens"]}}
