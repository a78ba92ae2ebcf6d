"""Scores a model on tasks. It draws no random number, and changes nothing in the model."""

from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch

from raytrain.data.tokenizers.chat import template_in
from raytrain.evaluation.answers import measure_answers
from raytrain.evaluation.encoding import Encoded, encode
from raytrain.evaluation.measures import measure
from raytrain.evaluation.prompts import Requests, requests_of, template_for
from raytrain.evaluation.tasks import LoadedTask
from raytrain.training.inference.greedy import GreedyWriter
from raytrain.training.inference.likelihoods import totals_of
from raytrain.training.models.exported import is_a_known_family, load_tokenizer, positions_of
from raytrain.training.process_group import ProcessGroup
from raytrain.types.scores import Measured, PinnedTask

MAX_TREE = 2048  # tokens in a row whose choices share their context. Its mask takes their square.
Part = TypeVar("Part")


class Scorer:
    """For models with one tokenizer. It tokenizes each task once for all of them."""

    def __init__(
        self, tokenizer_folder: Path, heartbeat: Callable[[], None], *, knows_chats: bool = True
    ) -> None:
        tokenizer = load_tokenizer(tokenizer_folder)
        self._heartbeat = heartbeat
        self._tokenizer = tokenizer.backend_tokenizer
        self._template = template_in(tokenizer_folder)
        self._knows_chats = knows_chats
        self._eos_id = tokenizer.eos_token_id
        self._first_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._encoded: dict[tuple[str, int, int], Encoded] = {}
        self._requests: dict[tuple[str, int], Requests] = {}

    def score(
        self, model: Any, pinned: PinnedTask, task: LoadedTask, group: ProcessGroup | None = None
    ) -> Measured | None:
        """The ranks share the work. With a group, it is None if one of them ran out of memory."""
        score = self._by_answers if task.form == "written" else self._by_likelihoods
        was_training = model.training
        try:
            return score(model.eval(), pinned, task, group)
        finally:
            model.train(was_training)

    def _by_likelihoods(
        self, model: Any, pinned: PinnedTask, task: LoadedTask, group: ProcessGroup | None
    ) -> Measured | None:
        encoded = self._encode(model, pinned, task)
        spans = len(encoded.requests)
        parts = _shared_out(group, lambda own: totals_of(model, encoded.trees[own], spans, self._heartbeat))
        if parts is None:
            return None
        log_likelihoods, misses = np.sum(parts, 0)
        return measure(task, pinned, encoded, log_likelihoods, misses, self._tokenizer.get_vocab_size())

    def _encode(self, model: Any, pinned: PinnedTask, task: LoadedTask) -> Encoded:
        # A sliding window goes by the place in the row, which in a tree is not the position.
        window = getattr(model.config, "sliding_window", None) or MAX_TREE
        positions = positions_of(model)
        tree_size = min(MAX_TREE, window) if is_a_known_family(model) else 0
        key = (pinned.digest, positions, tree_size)
        if key not in self._encoded:
            self._encoded[key] = encode(task, self._tokenizer, self._first_id, positions, tree_size)
        return self._encoded[key]

    def _by_answers(
        self, model: Any, pinned: PinnedTask, task: LoadedTask, group: ProcessGroup | None
    ) -> Measured | None:
        positions = positions_of(model)
        key = (pinned.digest, positions)
        if key not in self._requests:
            template = template_for(task, self._template, knows_chats=self._knows_chats)
            self._requests[key] = requests_of(task, self._tokenizer, template, self._first_id, positions)
        requests = self._requests[key]
        writer = GreedyWriter(model, self._tokenizer, self._eos_id, self._heartbeat)
        numbers = range(len(requests.of_items))
        parts = _shared_out(
            group, lambda own: list(zip(numbers[own], writer.write(requests.of_items[own]), strict=True))
        )
        if parts is None:
            return None
        return measure_answers(task, pinned, requests, [written for _, written in sorted(chain(*parts))])


def _shared_out(group: ProcessGroup | None, work: Callable[[slice], Part]) -> list[Part] | None:
    """Each rank works on its slice, and gets the results of all."""
    ranks = group or ProcessGroup()
    try:
        own: Part | None = work(slice(ranks.rank, None, ranks.size))
    except torch.OutOfMemoryError:
        if not group:
            raise
        own = None
    parts = [part for part in ranks.gather(own) if part is not None]
    return parts if len(parts) == ranks.size else None
