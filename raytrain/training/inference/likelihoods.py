"""Scores a model on tasks. It draws no random number, and changes nothing in the model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain.evaluation.encoding import Array, Encoded, Tree, encode
from raytrain.evaluation.measures import measure
from raytrain.evaluation.tasks import LoadedTask
from raytrain.training.devices import INFERENCE_LOCK, sent_to
from raytrain.training.models.exported import has_plain_head, load_tokenizer, positions_of
from raytrain.training.process_group import ProcessGroup
from raytrain.types.scores import Measured, PinnedTask

BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
MAX_LOGITS = {"cpu": 2**22, "cuda": 2**26}  # at once
MAX_TREE = 2048  # tokens in a row whose choices share their context. Its mask takes their square.


class Scorer:
    """For models with one tokenizer. It tokenizes each task once for all of them."""

    def __init__(self, tokenizer_folder: Path, heartbeat: Callable[[], None]) -> None:
        tokenizer = load_tokenizer(tokenizer_folder)
        self._heartbeat = heartbeat
        self._tokenizer = tokenizer.backend_tokenizer
        self._first_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._encoded: dict[tuple[str, int, int], Encoded] = {}

    def score(
        self, model: Any, pinned: PinnedTask, task: LoadedTask, group: ProcessGroup | None = None
    ) -> Measured | None:
        """The ranks share the work. With a group, it is None if one of them ran out of memory."""
        encoded = self._encode(model, pinned, task)
        ranks = group or ProcessGroup()
        own_trees = encoded.trees[ranks.rank :: ranks.size]
        was_training = model.training
        try:
            totals: Array | None = self._totals(model.eval(), own_trees, len(encoded.requests))
        except torch.OutOfMemoryError:
            if not group:
                raise
            totals = None
        finally:
            model.train(was_training)
        parts = [part for part in ranks.gather(totals) if part is not None]
        if len(parts) < ranks.size:
            return None
        log_likelihoods, misses = np.sum(parts, 0)
        return measure(task, pinned, encoded, log_likelihoods, misses, self._tokenizer.get_vocab_size())

    def _encode(self, model: Any, pinned: PinnedTask, task: LoadedTask) -> Encoded:
        # A sliding window goes by the place in the row, which in a tree is not the position.
        window = getattr(model.config, "sliding_window", None) or MAX_TREE
        positions = positions_of(model)
        tree_size = min(MAX_TREE, window) if has_plain_head(model) else 0
        key = (pinned.digest, positions, tree_size)
        if key not in self._encoded:
            self._encoded[key] = encode(task, self._tokenizer, self._first_id, positions, tree_size)
        return self._encoded[key]

    @torch.no_grad()
    def _totals(self, model: Any, trees: Sequence[Tree], spans: int) -> Array:
        """For each span: its log-likelihood, and how many of its tokens were not the likeliest."""
        totals = np.zeros((2, spans))
        device = model.device
        # LoRA's frozen weights may be held in 16 bits, and then need autocast.
        narrow_dtype = next(
            (weight.dtype for weight in model.parameters() if weight.element_size() < 4), None
        )
        chunks: list[Tensor] = []
        for batch in _batches(trees, BATCH_TOKENS[device.type] if has_plain_head(model) else 512):
            self._heartbeat()
            with INFERENCE_LOCK, torch.autocast(device.type, narrow_dtype) if narrow_dtype else nullcontext():
                chunks += _predictions(model, batch)
        if not chunks:
            return totals
        predictions = torch.cat(chunks, 1).cpu().numpy()  # This is the only read from the device.
        span_of_each_target = np.concatenate([tree.spans for tree in trees])
        for total, values in zip(totals, predictions, strict=True):
            np.add.at(total, span_of_each_target, values.astype(float))
        return totals


def _batches(trees: Sequence[Tree], tokens: int) -> Iterator[Sequence[Tree]]:
    start = 0
    while start < len(trees):
        batch = trees[start : start + max(1, tokens // len(trees[start].ids))]
        yield batch
        start += len(batch)


def _predictions(model: Any, batch: Sequence[Tree]) -> Iterator[Tensor]:
    """In chunks of two rows: each target's log-probability, and whether another token was likelier."""
    device = model.device
    width = len(batch[0].ids)
    states, head = _states_and_head(model, batch, width)
    columns = np.concatenate([row * width + tree.places for row, tree in enumerate(batch)])
    places = sent_to(device, torch.from_numpy(columns).long())
    targets = sent_to(device, torch.from_numpy(np.concatenate([tree.targets for tree in batch])).long())
    size = max(1, MAX_LOGITS[device.type] // model.config.get_text_config().vocab_size)
    for chunk_places, chunk_targets in zip(places.split(size), targets.split(size), strict=True):
        logits = head(states.flatten(0, 1)[chunk_places]).float()
        log_probs = logits.gather(1, chunk_targets[:, None])[:, 0] - logits.logsumexp(1)
        yield torch.stack([log_probs, (logits.argmax(1) != chunk_targets).float()])


def _states_and_head(model: Any, batch: Sequence[Tree], width: int) -> tuple[Tensor, torch.nn.Module]:
    """The head is applied later where that is possible, and then only at the targets."""
    table = np.zeros((3, len(batch), width), np.int64)
    table[2] = np.arange(1, width + 1)  # A token of padding attends to itself alone.
    for row, tree in enumerate(batch):
        table[:, row, : len(tree.ids)] = (tree.ids, tree.positions, tree.ends)
    ids, positions, ends = sent_to(model.device, torch.from_numpy(table))
    if not has_plain_head(model):
        return model(ids).logits, torch.nn.Identity()
    branching: dict[str, Tensor] = {}
    if not all(tree.is_chain for tree in batch):
        columns = torch.arange(width, device=model.device)
        mask = (columns <= columns[:, None]) & (columns[:, None] < ends[:, None, :])
        branching = {"position_ids": positions, "attention_mask": mask[:, None]}
    states = model.base_model(ids, use_cache=False, **branching).last_hidden_state
    return states, model.get_output_embeddings()
