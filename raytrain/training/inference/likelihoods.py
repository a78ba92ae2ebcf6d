"""The likelihoods of a task's continuations, in batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from raytrain.evaluation.encoding import Array, Tree
from raytrain.training.devices import INFERENCE_LOCK, sent_to
from raytrain.training.models.exported import autocast_for, is_a_known_family

BATCH_TOKENS = {"cpu": 2048, "cuda": 8192}
BATCH_TOKENS_WITH_LOGITS = 512  # for a model that gives those of every position
MAX_LOGITS = {"cpu": 2**22, "cuda": 2**26}  # at once


@torch.no_grad()
def totals_of(model: Any, trees: Sequence[Tree], spans: int, heartbeat: Callable[[], None]) -> Array:
    """For each span: its log-likelihood, and how many of its tokens were not the likeliest."""
    totals = np.zeros((2, spans))
    tokens = BATCH_TOKENS[model.device.type] if is_a_known_family(model) else BATCH_TOKENS_WITH_LOGITS
    chunks: list[Tensor] = []
    for batch in _batches(trees, tokens):
        heartbeat()
        with INFERENCE_LOCK, autocast_for(model):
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
    if not is_a_known_family(model):
        return model(ids).logits, torch.nn.Identity()
    branching: dict[str, Tensor] = {}
    if not all(tree.is_chain for tree in batch):
        columns = torch.arange(width, device=model.device)
        mask = (columns <= columns[:, None]) & (columns[:, None] < ends[:, None, :])
        branching = {"position_ids": positions, "attention_mask": mask[:, None]}
    states = model.base_model(ids, use_cache=False, **branching).last_hidden_state
    return states, model.get_output_embeddings()
