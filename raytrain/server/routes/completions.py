"""Text from a model, in the form of OpenAI's API."""

import asyncio
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import aclosing
from typing import Any

from fastapi import APIRouter, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import StreamingResponse

from raytrain.control.models.generation import ChosenModel, InferenceProcess
from raytrain.server.auth.access import MEMBER, Who
from raytrain.server.openai_api.answers import AnswerWriter, Part
from raytrain.server.openai_api.requests import Chat, Completion
from raytrain.server.schemas import json_answer
from raytrain.store import Store
from raytrain.types.inference import Question, Reply
from raytrain.types.runs import TRAINING, Run
from raytrain.utils.threads import in_thread

MAX_LISTED = 1000


def talking_routes(store: Store, inference: InferenceProcess) -> APIRouter:
    router = APIRouter(tags=["models"])

    @router.get("/models", **MEMBER)
    def models(caller: Who) -> dict[str, Any]:
        """Your newest runs that have taken a step; an admin has everybody's."""
        runs = store.views.search(owner=None if caller.is_admin else caller.name, limit=MAX_LISTED)
        listed = [_entry(run, run.id) for run in runs if run.kind == TRAINING and run.step]
        return {"object": "list", "data": listed}

    @router.get("/models/{model:path}", **MEMBER)
    def show_model(model: str, caller: Who) -> dict[str, Any]:
        """`model` is `RUN`, `RUN@STEP`, `RUN@best`, a folder or a Hub id."""
        chosen = inference.model(model, caller)
        if chosen.origin:
            return {"id": model, "object": "model", "created": 0, "owned_by": "", "name": model}
        return _entry(store.views.get(chosen.pinned.name), model)

    @router.post("/completions", response_model=dict[str, Any], **MEMBER)
    async def complete(body: Completion, caller: Who, request: Request) -> Response:
        """`prompt` is a text or its token ids, or a list of either."""
        return await answer(body, caller, request)

    @router.post("/chat/completions", response_model=dict[str, Any], **MEMBER)
    async def chat(body: Chat, caller: Who, request: Request) -> Response:
        return await answer(body, caller, request)

    async def answer(body: Completion | Chat, caller: Who, request: Request) -> Response:
        model = await run_in_threadpool(inference.model, body.model, caller)
        questions = body.questions()

        async def all_parts() -> AsyncIterator[Part]:
            # Each prompt waits for its own turn, so that a long list holds nobody else up.
            for index, question in enumerate(questions):
                if index and not body.stream and await request.is_disconnected():
                    return
                async with aclosing(_replies(inference, model, question)) as replies:
                    async for reply in replies:
                        yield Part(index, reply)

        has_logprobs = questions[0].logprobs is not None
        writer = AnswerWriter(model.title, is_chat=isinstance(body, Chat), has_logprobs=has_logprobs)
        parts = all_parts()
        first = await anext(parts)  # so that a refusal still has its status
        if body.stream:
            has_usage = bool(body.stream_options and body.stream_options.include_usage)
            headers = {"Cache-Control": "no-store", "X-Accel-Buffering": "no"}
            return StreamingResponse(
                writer.events(first, parts, has_usage), 200, headers, "text/event-stream"
            )
        return json_answer(writer.whole([first, *[part async for part in parts]]))

    return router


def _entry(run: Run, model_id: str) -> dict[str, Any]:
    created = int(run.created_at)
    return {"id": model_id, "object": "model", "created": created, "owned_by": run.owner, "name": run.name}


async def _replies(
    inference: InferenceProcess, model: ChosenModel, question: Question
) -> AsyncGenerator[Reply]:
    """The process stops once nobody takes these any more."""
    loop = asyncio.get_running_loop()
    queue = asyncio.Queue[Reply | None]()
    is_over = False

    def hear(reply: Reply | None) -> bool:
        if not is_over:
            loop.call_soon_threadsafe(queue.put_nowait, reply)
        return not is_over

    asking = in_thread(inference.ask, model, question, hear)
    asking.add_done_callback(lambda _: hear(None))
    try:
        while reply := await queue.get():
            yield reply
        asking.result()
    finally:
        is_over = True
