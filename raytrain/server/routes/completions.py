"""Text from a run's model, in the form of OpenAI's API."""

import asyncio
import secrets
import time
from collections.abc import AsyncIterator
from typing import Annotated, Any, Literal, Self

from fastapi import APIRouter, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse
from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from raytrain.control.models.generation import InferenceProcess
from raytrain.server.auth.access import MEMBER, Who
from raytrain.server.schemas import Body, json_answer
from raytrain.spec.values import Text
from raytrain.store import Store
from raytrain.store.columns import to_json
from raytrain.types.inference import MAX_NEW_TOKENS, MAX_PROMPT_CHARS, AnswerEnd, Question, Reply
from raytrain.types.runs import TRAINING
from raytrain.utils.formatting import storable
from raytrain.utils.threads import in_thread

DEFAULT_TOKENS, MAX_LISTED = 256, 1000
Words = Annotated[str, Field(max_length=MAX_PROMPT_CHARS), AfterValidator(storable)]
Tokens = Annotated[int, Field(ge=1, le=MAX_NEW_TOKENS)]
Stop = Annotated[str, Field(min_length=1, max_length=100), AfterValidator(storable)]
Nought = Annotated[float, Field(ge=0, le=0)]


def _joined(content: Any) -> Any:
    """A message may come as a list of parts."""
    is_text = isinstance(content, list) and all(
        isinstance(p, dict) and isinstance(p.get("text"), str) for p in content
    )
    return "".join(part["text"] for part in content) if is_text else content


class StreamOptions(Body):
    include_usage: bool = False


class Generation(Body):
    """Settings that raytrain lacks are taken only with the value that turns them off."""

    model: Text  # RUN, RUN@STEP or RUN@best
    max_tokens: Tokens | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=4)] | None = None
    stream: bool | None = False
    stream_options: StreamOptions | None = None
    n: Literal[1] | None = None
    frequency_penalty: Nought | None = None
    presence_penalty: Nought | None = None
    logprobs: Literal[False] | None = None
    user: Text | None = None  # a client's label, which asks for nothing

    def question(self, prompt: str | list[dict[str, Any]]) -> Question:
        temperature, top_p = (1.0 if each is None else each for each in (self.temperature, self.top_p))
        stops = [self.stop] if isinstance(self.stop, str) else self.stop or []
        return Question(prompt, self.max_tokens or DEFAULT_TOKENS, temperature, top_p, self.seed, stops)


class Completion(Generation):
    prompt: Words = ""
    echo: Literal[False] | None = None


class Message(Body):
    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Words, BeforeValidator(_joined, json_schema_input_type=Words | list[dict[str, Any]])]


class Chat(Generation):
    messages: Annotated[list[Message], Field(min_length=1, max_length=1000)]
    max_completion_tokens: Tokens | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        if sum(len(each.content) for each in self.messages) > MAX_PROMPT_CHARS:
            raise ValueError(f"a chat has {MAX_PROMPT_CHARS:,} characters at most")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


def talking_routes(store: Store, talker: InferenceProcess) -> APIRouter:
    router = APIRouter(tags=["models"])

    @router.get("/models", **MEMBER)
    def models(caller: Who) -> dict[str, Any]:
        """Your newest runs that have taken a step; an admin has everybody's."""
        runs = store.views.search(owner=None if caller.is_admin else caller.name, limit=MAX_LISTED)
        listed = [
            {
                "id": run.id,
                "object": "model",
                "created": int(run.created_at),
                "owned_by": run.owner,
                "name": run.name,
            }
            for run in runs
            if run.kind == TRAINING and run.step
        ]
        return {"object": "list", "data": listed}

    @router.post("/completions", response_model=dict[str, Any], **MEMBER)
    async def complete(body: Completion, caller: Who) -> Response:
        return await answer(body, body.question(body.prompt), caller)

    @router.post("/chat/completions", response_model=dict[str, Any], **MEMBER)
    async def chat(body: Chat, caller: Who) -> Response:
        messages = [
            {"role": m.role.replace("developer", "system"), "content": m.content} for m in body.messages
        ]
        return await answer(body, body.question(messages), caller)

    async def answer(body: Generation, question: Question, caller: Who) -> Response:
        model = await run_in_threadpool(talker.model, body.model, caller)
        loop, queue, is_over = asyncio.get_running_loop(), asyncio.Queue[Reply | None](), False

        def hear(reply: Reply | None) -> bool:
            if not is_over:
                loop.call_soon_threadsafe(queue.put_nowait, reply)
            return not is_over

        asking = in_thread(talker.ask, model, question, hear)
        asking.add_done_callback(lambda _: hear(None))

        async def replies() -> AsyncIterator[Reply]:
            nonlocal is_over
            try:
                while reply := await queue.get():
                    yield reply
                asking.result()
            finally:
                is_over = True

        parts, form = replies(), _Form(isinstance(body, Chat), f"{model.name}@{model.step}")
        first = await anext(parts)  # so that a refusal still has its status
        if body.stream:
            has_usage = bool(body.stream_options and body.stream_options.include_usage)
            headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
            return StreamingResponse(form.events(first, parts, has_usage), 200, headers, "text/event-stream")
        return json_answer(form.whole([first, *[each async for each in parts]]))

    return router


class _Form:
    def __init__(self, is_chat: bool, model: str) -> None:
        self._is_chat = is_chat
        name = f"{'chatcmpl' if is_chat else 'cmpl'}-{secrets.token_hex(12)}"
        self._head = {"id": name, "created": int(time.time()), "model": model}

    def whole(self, replies: list[Reply]) -> dict[str, Any]:
        ending = replies[-1].ending
        assert ending
        return self._body(Reply("".join(each.text for each in replies), ending), "message") | _usage(ending)

    async def events(self, reply: Reply, rest: AsyncIterator[Reply], has_usage: bool) -> AsyncIterator[str]:
        try:
            yield f"data: {to_json(self._body(reply, 'delta'))}\n\n"
            async for reply in rest:
                if reply.text or reply.ending:
                    yield f"data: {to_json(self._body(reply, 'delta', has_role=False))}\n\n"
        except Exception as error:  # the status has been sent
            yield f"data: {to_json({'error': {'message': storable(str(error))}})}\n\n"
            return
        if has_usage and reply.ending:
            yield f"data: {to_json(self._body(reply, 'delta') | {'choices': []} | _usage(reply.ending))}\n\n"
        yield "data: [DONE]\n\n"

    def _body(self, reply: Reply, key: str, *, has_role: bool = True) -> dict[str, Any]:
        choice = {"index": 0, "finish_reason": reply.ending and reply.ending.reason, "logprobs": None}
        if not self._is_chat:
            return self._head | {"object": "text_completion", "choices": [choice | {"text": reply.text}]}
        message = ({"role": "assistant"} if has_role else {}) | {"content": reply.text}
        kind = "chat.completion" + ".chunk" * (key == "delta")
        return self._head | {"object": kind, "choices": [{**choice, key: message}]}


def _usage(ending: AnswerEnd) -> dict[str, Any]:
    counts = {
        name: getattr(ending, name) for name in ("prompt_tokens", "completion_tokens", "truncated_tokens")
    }
    return {"usage": counts | {"total_tokens": ending.prompt_tokens + ending.completion_tokens}}
