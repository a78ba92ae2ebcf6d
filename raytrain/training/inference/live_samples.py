"""Text from the newest weights while a run trains. It changes none of the run's numbers."""

import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import islice
from typing import Any, Protocol

from tokenizers import Tokenizer

from raytrain.spec import Spec
from raytrain.training import cuda_errors
from raytrain.training.devices import LAUNCH_LOCK
from raytrain.training.inference.generation import next_ids, prompt_ids
from raytrain.training.step import Learner

PAUSE_SECONDS = 20.0
MAX_SHARE_OF_TIME = 0.005
TEMPERATURE = 0.8


class SampleSink(Protocol):
    def tokenizer_definition(self) -> str | None:
        """None if the data came tokenized, or nobody reads this worker's samples."""

    def wants_a_sample(self) -> bool:
        """True once for each request."""

    def sample(self, step: int, text: str) -> None: ...

    def log(self, text: str) -> None: ...


class Sampler:
    def __init__(self, spec: Spec, learner: Learner, eos_id: int | None, sink: SampleSink) -> None:
        self._train, self._model, self._eos_id, self._sink = spec.train, learner.model, eos_id, sink
        self._due_at = time.monotonic() + PAUSE_SECONDS
        is_narrow = any(weight.element_size() < 4 for weight in learner.model.parameters())
        self._autocast: Callable[[], AbstractContextManager[Any]] = (
            learner.autocast if is_narrow else nullcontext
        )

    @cached_property
    def _tokenizer(self) -> Tokenizer | None:
        definition = self._sink.tokenizer_definition()
        return Tokenizer.from_str(definition) if definition else None

    def sample_if_due(self, step: int, is_last: bool) -> None:
        is_due = self._sink.wants_a_sample() or is_last or time.monotonic() > self._due_at
        if not is_due or not self._train.sample_tokens:
            return
        began = time.monotonic()
        if self._tokenizer and self._eos_id is not None:
            try:
                self._sink.sample(step, self._text(self._tokenizer, self._eos_id, step))
            except RuntimeError as error:
                if cuda_errors.is_from_cuda(error):
                    raise
                self._sink.log(f"no sample of step {step:,}: {error}")
        self._due_at = time.monotonic() + max(PAUSE_SECONDS, (time.monotonic() - began) / MAX_SHARE_OF_TIME)

    def _text(self, tokenizer: Tokenizer, eos_id: int, step: int) -> str:
        ids = prompt_ids(tokenizer, self._train.sample_prompt)
        self._model.eval()
        try:
            with LAUNCH_LOCK, self._autocast():
                new = next_ids(self._model, ids, tokenizer.get_vocab_size(), eos_id, TEMPERATURE, seed=step)
                return str(tokenizer.decode([*ids, *islice(new, self._train.sample_tokens)]))
        finally:
            self._model.train()
