"""Text from the newest weights while a run trains. It changes none of the run's numbers."""

import math
import time
from contextlib import nullcontext
from itertools import islice

from tokenizers import Tokenizer

from raytrain.spec import Spec
from raytrain.training import cuda_errors
from raytrain.training.devices import Marker
from raytrain.training.inference.detokenizer import Detokenizer
from raytrain.training.inference.generation import next_ids, prompt_ids
from raytrain.training.interfaces import Reporter
from raytrain.training.step import Learner
from raytrain.utils.threads import in_thread

PAUSE_SECONDS = 20.0
MAX_SHARE_OF_TIME = 0.005
TEMPERATURE = 0.8


class Sampler:
    def __init__(self, spec: Spec, learner: Learner, eos_id: int | None, reporter: Reporter) -> None:
        self._prompt = spec.train.sample_prompt
        self._tokens = spec.train.sample_tokens
        self._learner = learner
        self._eos_id = eos_id
        self._reporter = reporter
        self._due_at = time.monotonic() + PAUSE_SECONDS
        # It comes from the service, which no step may wait for.
        self._tokenizer = in_thread(self._load_tokenizer)

    def _load_tokenizer(self) -> Tokenizer | None:
        definition = self._reporter.tokenizer_definition() if self._tokens else None
        return Tokenizer.from_str(definition) if definition else None

    def is_due(self) -> bool:
        if self._reporter.wants_a_sample():
            self._due_at = 0.0
        return time.monotonic() > self._due_at and self._tokenizer.done()

    def sample(self, step: int) -> None:
        tokenizer = self._tokenizer.result()
        if not tokenizer or self._eos_id is None:
            self._due_at = math.inf
            return
        Marker(self._learner.device).wait()  # The steps that are still queued are not the sample's time.
        began = time.monotonic()
        try:
            with self._reporter.timesheet.on("samples"):
                self._reporter.sample(step, self._text(tokenizer, self._eos_id, step))
        except RuntimeError as error:
            if cuda_errors.is_from_cuda(error):
                raise
            self._reporter.log(f"no sample of step {step:,}: {error}")
        seconds = time.monotonic() - began
        self._due_at = time.monotonic() + max(PAUSE_SECONDS, seconds / MAX_SHARE_OF_TIME)

    def _text(self, tokenizer: Tokenizer, eos_id: int, step: int) -> str:
        model = self._learner.model
        ids = prompt_ids(tokenizer, self._prompt)
        # LoRA's frozen weights may be held in 16 bits, and then need autocast.
        has_narrow_weights = any(weight.element_size() < 4 for weight in model.parameters())
        model.eval()
        try:
            with self._learner.autocast() if has_narrow_weights else nullcontext():
                new_ids = next_ids(model, ids, tokenizer.get_vocab_size(), eos_id, TEMPERATURE, seed=step)
                return Detokenizer(tokenizer, []).text_of([*ids, *islice(new_ids, self._tokens)])
        finally:
            model.train()
