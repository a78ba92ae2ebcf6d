"""The process that generates text for the API. It answers on its CPU, one question at a time."""

import os
import resource
import select
import sys
import time
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, Literal

import msgspec
import psutil
import torch
from tokenizers.decoders import DecodeStream

from raytrain.errors import BadInput
from raytrain.training.inference.generation import next_ids, prompt_ids
from raytrain.training.models.exported import load_exported, load_tokenizer, positions_of
from raytrain.types.inference import (
    MAX_CONTEXT,
    MAX_PROMPT_CHARS,
    MAX_SECONDS,
    AnswerEnd,
    InferenceRequest,
    Question,
    Reply,
)
from raytrain.utils.formatting import storable

MAX_THREADS = 4
WORKING_BYTES = 2**31  # besides the weights


def answer(model: Any, tokenizer: Any, question: Question) -> Iterator[Reply]:
    deadline, whole = time.monotonic() + MAX_SECONDS, _prompt(tokenizer, question)
    ids, backend = whole[-min(MAX_CONTEXT, positions_of(model)) :], tokenizer.backend_tokenizer
    # The prompt is decoded too, because some tokenizers drop a space at the start of a text.
    stream, held, count = DecodeStream(ids[-8:], skip_special_tokens=True), "", 0
    reason: Literal["stop", "length"] = "stop"
    draws = next_ids(
        model,
        ids,
        len(tokenizer),
        tokenizer.eos_token_id,
        question.temperature,
        question.seed,
        question.top_p,
    )
    for count, token in enumerate(islice(draws, question.tokens), start=1):
        held += stream.step(backend, token) or ""
        if found := [at for stop in question.stops if (at := held.find(stop)) >= 0]:
            held = held[: min(found)]
            break
        if count == question.tokens or time.monotonic() > deadline:
            reason = "length"
            break
        starts = (n for n in range(len(held)) if any(stop.startswith(held[n:]) for stop in question.stops))
        ready = next(starts, len(held))
        yield Reply(held[:ready])
        held = held[ready:]
    yield Reply(held, AnswerEnd(reason, len(whole), count, len(whole) - len(ids)))


def _prompt(tokenizer: Any, question: Question) -> list[int]:
    if isinstance(question.prompt, str):
        return prompt_ids(tokenizer.backend_tokenizer, question.prompt)
    if not tokenizer.chat_template:
        raise BadInput(
            "this model has no chat template, so it only goes on from a text, as in `raytrain sample`"
        )
    try:
        text = tokenizer.apply_chat_template(question.prompt, add_generation_prompt=True, tokenize=False)
    except Exception as error:  # a template can raise anything
        raise BadInput(
            f"its chat template refuses this chat: {type(error).__name__}: {str(error)[:300]}"
        ) from None
    if len(text) > 2 * MAX_PROMPT_CHARS:
        raise BadInput(f"its chat template gives more than {2 * MAX_PROMPT_CHARS:,} characters")
    return list(tokenizer.encode(text, add_special_tokens=False))


def _limit_memory(more: int | None) -> None:
    hard = resource.getrlimit(resource.RLIMIT_DATA)[1]
    soft = hard if more is None else psutil.Process().memory_info().data + more
    resource.setrlimit(
        resource.RLIMIT_DATA, (soft if hard == resource.RLIM_INFINITY else min(soft, hard), hard)
    )


def main() -> None:
    """Any line that comes during an answer ends that."""
    out, loaded = os.fdopen(os.dup(1), "wb", buffering=0), dict[str, tuple[Any, Any]]()
    os.dup2(2, 1)
    os.nice(10)  # runs that train were granted the cores
    torch.set_num_threads(min(MAX_THREADS, max(1, torch.get_num_threads() // 2)))
    for line in filter(bytes.strip, sys.stdin.buffer):
        errand = msgspec.json.decode(line, type=InferenceRequest)
        loaded = {name: each for name, each in loaded.items() if name in (errand.model, *errand.keep)}
        try:
            if errand.folder:
                _limit_memory(None)
                loaded[errand.model] = load_exported(Path(errand.folder)), load_tokenizer(Path(errand.folder))
                _limit_memory(WORKING_BYTES)
            out.write(b"{}\n")  # it is loaded
            for reply in answer(*loaded[errand.model], errand.question):
                if not reply.ending and select.select([sys.stdin], [], [], 0)[0]:
                    raise BadInput("nobody waits for the answer")
                out.write(msgspec.json.encode(reply) + b"\n")
        except Exception as error:
            cause = str(error) if isinstance(error, BadInput) else f"the model failed: {error!r:.300}"
            out.write(msgspec.json.encode(Reply(refusal=storable(cause))) + b"\n")


if __name__ == "__main__":
    main()
