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
from raytrain.training.models.exported import has_plain_head, load_tokenizer, positions_of
from raytrain.training.process_group import ProcessGroup
from raytrain.types.scores import Measured, PinnedTask

BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
MAX_LOGITS = {"cpu": 2**22, "cuda": 2**26}  # at once
MAX_TREE = 2048  # tokens; its mask takes their square


class Scorer:
    """For models with one tokenizer. It tokenizes each task once for all of them."""

    def __init__(self, tokenizer_folder: Path, heartbeat: Callable[[], None]) -> None:
        tokenizer, self._heartbeat = load_tokenizer(tokenizer_folder), heartbeat
        self._tokenizer = tokenizer.backend_tokenizer
        self._first_id = tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        self._encoded: dict[tuple[str, int, int], Encoded] = {}

    def score(
        self, model: Any, pinned: PinnedTask, task: LoadedTask, group: ProcessGroup | None = None
    ) -> Measured | None:
        """The ranks share the work. With a group, it is None if one of them ran out of memory."""
        encoded, ranks = self._encode(model, pinned, task), group or ProcessGroup()
        was_training, mine = model.training, encoded.trees[ranks.rank :: ranks.size]
        try:
            totals: Array | None = self._totals(model.eval(), mine, len(encoded.requests))
        except torch.OutOfMemoryError:
            if not group:
                raise
            totals = None
        finally:
            model.train(was_training)
        parts = [part for part in ranks.gather(totals) if part is not None]
        if len(parts) < ranks.size:
            return None
        logs, misses = np.sum(parts, 0)
        return measure(task, pinned, encoded, logs, misses, self._tokenizer.get_vocab_size())

    def _encode(self, model: Any, pinned: PinnedTask, task: LoadedTask) -> Encoded:
        # A sliding window goes by the place in the row, which in a tree is not the position.
        window = getattr(model.config, "sliding_window", None) or MAX_TREE
        shape = positions_of(model), min(MAX_TREE, window) if has_plain_head(model) else 0
        if (key := (pinned.digest, *shape)) not in self._encoded:
            self._encoded[key] = encode(task, self._tokenizer, self._first_id, *shape)
        return self._encoded[key]

    @torch.no_grad()
    def _totals(self, model: Any, trees: Sequence[Tree], spans: int) -> Array:
        totals, device = np.zeros((2, spans)), model.device
        narrow = next((weight.dtype for weight in model.parameters() if weight.element_size() < 4), None)
        for batch in _batches(trees, BATCH_TOKENS[device.type] if has_plain_head(model) else 512):
            self._heartbeat()
            with torch.autocast(device.type, narrow) if narrow else nullcontext():
                values = torch.cat(list(_predictions(model, batch)), 1).cpu().numpy()
            numbers = np.concatenate([tree.spans for tree in batch])
            for total, each in zip(totals, values, strict=True):
                np.add.at(total, numbers, each.astype(float))
        return totals


def _batches(trees: Sequence[Tree], tokens: int) -> Iterator[Sequence[Tree]]:
    start = 0
    while start < len(trees):
        yield (batch := trees[start : start + max(1, tokens // len(trees[start].ids))])
        start += len(batch)


def _predictions(model: Any, batch: Sequence[Tree]) -> Iterator[Tensor]:
    """In parts: each target's log-probability, and under it whether another token was likelier."""
    device, width = model.device, len(batch[0].ids)
    table = np.zeros((3, len(batch), width), np.int64)
    table[2] = np.arange(1, width + 1)  # padding sees itself alone
    for row, tree in enumerate(batch):
        table[:, row, : len(tree.ids)] = tree.ids, tree.positions, tree.ends
    ids, positions, ends = torch.from_numpy(table).to(device)
    places, targets = (
        torch.from_numpy(np.concatenate(each)).long().to(device)
        for each in zip(*((row * width + t.places, t.targets) for row, t in enumerate(batch)), strict=True)
    )
    if has_plain_head(model):
        more: dict[str, Tensor] = {}
        if not all(tree.is_chain for tree in batch):
            order = torch.arange(width, device=device)
            sees = (order <= order[:, None]) & (order[:, None] < ends[:, None, :])
            more = {"position_ids": positions, "attention_mask": sees[:, None]}
        states = model.base_model(ids, use_cache=False, **more).last_hidden_state
        head = model.get_output_embeddings()
    else:
        states, head = model(ids).logits, torch.nn.Identity()
    rows = max(1, MAX_LOGITS[device.type] // model.config.get_text_config().vocab_size)
    for some, wanted in zip(places.split(rows), targets.split(rows), strict=True):
        logits = head(states.flatten(0, 1)[some]).float()
        own = logits.gather(1, wanted[:, None])[:, 0]
        yield torch.stack([own - logits.logsumexp(1), (logits.argmax(1) != wanted).float()])
