"""The inference process, which generates text for the API on its CPU, one request at a time."""

import os
import resource
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, Literal

import msgspec
import psutil
import torch
from tokenizers import Tokenizer

from raytrain.data.base_models import ModelOrigin
from raytrain.errors import BadInput, DataError
from raytrain.evaluation.model_folders import copy_model
from raytrain.training.inference.detokenizer import Detokenizer
from raytrain.training.inference.generation import next_ids, prompt_ids
from raytrain.training.inference.logprobs import TokenScorer
from raytrain.training.models.exported import load_exported, load_tokenizer, positions_of, try_the_cache
from raytrain.types.inference import (
    MAX_CONTEXT,
    MAX_PROMPT_CHARS,
    MAX_SECONDS,
    AnswerEnd,
    InferenceRequest,
    Question,
    Reply,
)
from raytrain.utils.files import wait_until_readable
from raytrain.utils.formatting import storable

MAX_THREADS = 4
WORKING_BYTES = 2**31  # besides the weights
LOADING_BYTES_PER_PARAMETER = 12  # in fp32, beside the mapped file and one copy in passing


def answer(model: Any, tokenizer: Any, question: Question) -> Iterator[Reply]:
    deadline = time.monotonic() + MAX_SECONDS
    backend = tokenizer.backend_tokenizer
    prompt = _prompt(tokenizer, question)
    window = min(MAX_CONTEXT, positions_of(model))
    scorer = None if question.logprobs is None else TokenScorer(backend, question.logprobs)
    prompt_text, offsets = _text_and_offsets(backend, question, prompt)
    if question.echo:
        scored = scorer.of_prompt(model, prompt, offsets, window, deadline) if scorer and prompt else []
        yield Reply(prompt_text, tokens=scored)

    ids = prompt[-window:]
    detokenizer = Detokenizer(backend, ids)
    newest_logits = deque[torch.Tensor](maxlen=1)
    offset = len(prompt_text)
    unsent = ""
    scored = []
    count = 0
    reason: Literal["stop", "length"] = "stop" if question.tokens else "length"
    draws = next_ids(
        model,
        ids,
        len(tokenizer),
        tokenizer.eos_token_id,
        question.temperature,
        question.seed,
        question.top_p,
        newest_logits.append,
    )
    for count, token in enumerate(islice(draws, question.tokens), start=1):
        if scorer:
            scored = scorer.scored(newest_logits[0][None], [token], [offset])
        new_text = detokenizer.step(token)
        offset += len(new_text)
        unsent += new_text
        stops_at = [unsent.index(stop) for stop in question.stops if stop in unsent]
        if stops_at:
            unsent = unsent[: min(stops_at)]
            break
        if count == question.tokens or time.monotonic() > deadline:
            reason = "length"
            break
        length = _length_before_any_stop(unsent, question.stops)
        yield Reply(unsent[:length], tokens=scored)
        unsent = unsent[length:]
        scored = []
    truncated = len(prompt) - len(ids)
    yield Reply(unsent, AnswerEnd(reason, len(prompt), count, truncated), tokens=scored)


def _text_and_offsets(tokenizer: Tokenizer, question: Question, ids: list[int]) -> tuple[str, list[int]]:
    """Returns the prompt's text, and where each of its tokens begins, if the answer needs either."""
    is_chat = not isinstance(question.prompt, str)
    if is_chat or not (question.echo or question.logprobs is not None):
        return "", []
    if question.ids is None:
        offsets = [start for start, _ in tokenizer.encode(question.prompt, add_special_tokens=False).offsets]
        return str(question.prompt), [0] * (len(ids) - len(offsets)) + offsets
    detokenizer = Detokenizer(tokenizer, [], keeps_special_tokens=True)
    pieces = [detokenizer.step(token) for token in ids]
    return "".join(pieces), list(accumulate(map(len, pieces[:-1]), initial=0))


def _length_before_any_stop(text: str, stops: Sequence[str]) -> int:
    """The text's end is held back while it may be the start of a stop sequence."""
    for length in range(len(text)):
        if any(stop.startswith(text[length:]) for stop in stops):
            return length
    return len(text)


def _prompt(tokenizer: Any, question: Question) -> list[int]:
    if question.ids is not None:
        if max(question.ids) >= len(tokenizer):
            raise BadInput(
                f"the prompt has the id {max(question.ids)}, and this model's tokenizer has "
                f"{len(tokenizer):,} tokens: take the one that `raytrain export` writes"
            )
        return question.ids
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


def _limit_memory(more_bytes: int | None) -> None:
    """To what the process holds now and so much more. None lifts the limit."""
    _, hard = resource.getrlimit(resource.RLIMIT_DATA)
    soft = hard if more_bytes is None else psutil.Process().memory_info().data + more_bytes
    if hard != resource.RLIM_INFINITY:
        soft = min(soft, hard)
    resource.setrlimit(resource.RLIMIT_DATA, (soft, hard))


def _load(folder: Path, request: InferenceRequest) -> tuple[Any, Any]:
    origin = request.origin
    # A folder's config may ask for a far larger model than its weights are.
    _limit_memory(LOADING_BYTES_PER_PARAMETER * origin.parameters + WORKING_BYTES if origin else None)
    try:
        if origin:
            is_from_the_hub = not origin.name.startswith("/")
            source = ModelOrigin(origin.source)
            copy_model(origin.name, source, folder, any_family=origin.any_family, may_link=is_from_the_hub)
        model = load_exported(folder, with_its_code=request.has_code)
        try_the_cache(model)
        return model, load_tokenizer(folder)
    finally:
        _limit_memory(WORKING_BYTES)


def main() -> None:
    """Requests come on stdin and replies go to stdout, as JSON lines. A line during an answer ends it."""
    replies = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)  # What a library prints must not end up among the replies.
    os.nice(10)  # The cores were granted to the runs that train.
    torch.set_num_threads(min(MAX_THREADS, max(1, torch.get_num_threads() // 2)))
    loaded: dict[str, tuple[Any, Any]] = {}
    for line in filter(bytes.strip, sys.stdin.buffer):
        request = msgspec.json.decode(line, type=InferenceRequest)
        loaded = {name: each for name, each in loaded.items() if name in (request.model, *request.keep)}
        try:
            if request.folder:
                loaded[request.model] = _load(Path(request.folder), request)
            replies.write(b"{}\n")  # An empty reply says that the model is loaded.
            for reply in answer(*loaded[request.model], request.question):
                has_input = wait_until_readable(sys.stdin, 0)
                if has_input and not reply.ending:
                    raise BadInput("nobody waits for the answer")
                replies.write(msgspec.json.encode(reply) + b"\n")
        except Exception as error:
            cause = (
                str(error) if isinstance(error, BadInput | DataError) else f"the model failed: {error!r:.300}"
            )
            replies.write(msgspec.json.encode(Reply(refusal=storable(cause))) + b"\n")


if __name__ == "__main__":
    main()
