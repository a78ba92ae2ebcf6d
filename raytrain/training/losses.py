"""From rows of `seq_len + 1` flagged ids to a model's inputs and its summed cross-entropy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import PreTrainedModel

from raytrain.types.token_flags import ID_BITS, NOT_A_TARGET, STARTS_EXAMPLE

IGNORED = -1


def targets_of(rows: Tensor) -> Tensor:
    targets = rows[:, 1:].flatten().clamp(min=IGNORED)
    return targets.where(targets < NOT_A_TARGET, IGNORED)


def inputs_of(rows: Tensor, packed: bool) -> dict[str, Any]:
    """In packed rows, each example counts its positions from 0 and sees only itself."""
    flagged = rows[:, :-1].clamp(min=0)
    inputs = {"input_ids": flagged & ID_BITS, "use_cache": False}
    if not packed:
        return inputs
    places = torch.arange(flagged.shape[1], device=rows.device)
    starts = places.where((flagged & STARTS_EXAMPLE) > 0, 0).cummax(1).values
    sees = (starts[:, :, None] <= places) & (places <= places[:, None])
    return inputs | {"position_ids": places - starts, "attention_mask": sees[:, None]}


CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
MIN_CHUNK_TOKENS = 256  # every chunk reads the whole output layer and adds to its gradient


class PlainLoss(nn.Module):
    def __init__(self, model: PreTrainedModel, packed: bool) -> None:
        super().__init__()
        self.model, self.packed = model, packed

    def forward(self, rows: Tensor) -> Tensor:
        logits = self.model(**inputs_of(rows, self.packed)).logits.flatten(0, 1).float()
        return functional.cross_entropy(logits, targets_of(rows), ignore_index=IGNORED, reduction="sum")


class FusedLoss(nn.Module):
    """The output layer and the loss together, a chunk of tokens at a time: never all logits at once."""

    def __init__(self, model: PreTrainedModel, packed: bool) -> None:
        super().__init__()
        self.model, self.packed = model, packed
        self.score = ChunkScore(model.get_output_embeddings().weight.requires_grad)

    def forward(self, rows: Tensor) -> Tensor:
        body = self.model.base_model(**inputs_of(rows, self.packed))
        hidden, weight = body.last_hidden_state.flatten(0, 1), self.model.get_output_embeddings().weight
        kind = rows.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        with torch.autocast(kind, enabled=False):
            return _chunked(hidden, weight, targets_of(rows), self.score, dtype)


class ChunkScore(nn.Module):
    def __init__(self, trains_weight: bool) -> None:
        super().__init__()
        self.trains_weight = trains_weight

    def forward(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        """The loss and, in training, its gradients for `hidden` and `weight`."""
        counts, columns = (targets >= 0)[:, None], targets.clamp(min=0)[:, None]
        log_probs = (hidden @ weight.T).log_softmax(1, dtype=torch.float32)
        loss = -log_probs.gather(1, columns).where(counts, 0).sum()
        if not self.training:
            return (loss,)
        grad_logits = log_probs.exp_()
        if torch.compiler.is_compiling():  # a comparison fuses with its neighbours, and a scatter does not
            grad_logits = grad_logits - (torch.arange(len(weight), device=weight.device) == columns).float()
        else:
            grad_logits.scatter_(1, columns, grad_logits.gather(1, columns) - 1)
        grad_logits = grad_logits.to(hidden.dtype)
        hidden_grad = (grad_logits @ weight) * counts
        return (
            (loss, hidden_grad, grad_logits.T @ (hidden * counts))
            if self.trains_weight
            else (loss, hidden_grad)
        )


class _Chunked(torch.autograd.Function):
    """The loss is a sum, so its gradients are known up to a factor while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, score: ChunkScore, dtype: torch.dtype
    ) -> Tensor:
        size = max(MIN_CHUNK_TOKENS, CHUNK_LOGITS[hidden.device.type] // len(weight))
        count, cast = -(-len(hidden) // size), weight.detach().to(dtype)
        total, hidden_grads = torch.zeros((), device=hidden.device), []
        weight_grad = torch.zeros_like(weight) if score.training and score.trains_weight else None
        for rows, wanted in zip(hidden.detach().chunk(count), targets.chunk(count), strict=True):
            # Copies, because compiled code tells views apart by their offsets.
            loss, *gradients = score(rows.to(dtype, copy=True), cast, wanted.clone())
            total += loss
            hidden_grads += gradients[:1]
            if weight_grad is not None:
                weight_grad += gradients[1]
        if score.training:
            ctx.save_for_backward(torch.cat(hidden_grads).to(hidden.dtype), weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad * factor, None if weight_grad is None else weight_grad * factor, None, None, None


_chunked: Callable[..., Tensor] = _Chunked.apply
