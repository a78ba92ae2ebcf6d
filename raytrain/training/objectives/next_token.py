"""From rows of `seq_len + 1` flagged ids to a model's inputs and its summed cross-entropy."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.training.fast.attention import mask_of
from raytrain.training.objectives.token_metrics import CHUNK_TOKENS, TokenMetrics, sums_of
from raytrain.types.token_flags import ID_BITS, NOT_A_TARGET, STARTS_EXAMPLE

IGNORED = -1


def targets_of(rows: Tensor) -> Tensor:
    targets = rows[:, 1:].flatten().clamp(min=IGNORED)
    return targets.where(targets < NOT_A_TARGET, IGNORED)


def inputs_of(rows: Tensor, packed: bool, sparse: bool = False) -> dict[str, Any]:
    """In packed rows, each example counts its positions from 0 and sees only itself."""
    flagged = rows[:, :-1].clamp(min=0)
    inputs = {"input_ids": flagged & ID_BITS, "use_cache": False}
    if not packed:
        return inputs
    places = torch.arange(flagged.shape[1], device=rows.device)
    starts = places.where((flagged & STARTS_EXAMPLE) > 0, 0).cummax(1).values
    return inputs | {"position_ids": places - starts, "attention_mask": mask_of(starts, sparse)}


CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
MIN_CHUNK_TOKENS = 256  # every chunk reads the whole output layer and adds to its gradient
VOCAB_MULTIPLE = {"cpu": 1, "cuda": 64}  # tensor cores are several times slower on other widths
FP16_HEADROOM = 64.0  # no loss scale guards the sum over a chunk's tokens


class Loss(nn.Module):
    def __init__(self, model: Any, packed: bool, sparse: bool = False) -> None:
        super().__init__()
        self.model, self.packed, self.sparse = model, packed, sparse
        self.token_metrics = TokenMetrics()
        self.sums: list[Tensor] = []  # outside training: accuracy's and entropy's, until they are taken

    def inputs(self, rows: Tensor) -> dict[str, Any]:
        return inputs_of(rows, self.packed, self.sparse and self.training)  # validation is not compiled


class PlainLoss(Loss):
    def forward(self, rows: Tensor) -> Tensor:
        logits, targets = self.model(**self.inputs(rows)).logits.flatten(0, 1), targets_of(rows)
        self.token_metrics.keep(logits, targets)
        logits = logits.float()
        for some in (
            () if self.training else zip(logits.split(CHUNK_TOKENS), targets.split(CHUNK_TOKENS), strict=True)
        ):
            self.sums.append(sums_of(some[0].log_softmax(1), some[1]))
        return functional.cross_entropy(logits, targets, ignore_index=IGNORED, reduction="sum")


class FusedLoss(Loss):
    """The output layer and the loss together, a chunk of tokens at a time: never all logits at once."""

    def __init__(self, model: Any, packed: bool, sparse: bool = False) -> None:
        super().__init__(model, packed, sparse)
        weight = model.get_output_embeddings().weight
        self.score = ChunkScore(len(weight), weight.requires_grad, self.sums)

    def forward(self, rows: Tensor) -> Tensor:
        hidden = self.model.base_model(**self.inputs(rows)).last_hidden_state.flatten(0, 1)
        weight, targets, kind = self.model.get_output_embeddings().weight, targets_of(rows), rows.device.type
        dtype = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else weight.dtype
        with torch.autocast(kind, enabled=False):
            cast = weight.detach().to(dtype)
            self.token_metrics.keep(hidden, targets, cast)
            if missing := -len(cast) % VOCAB_MULTIPLE[kind]:
                cast = functional.pad(cast, (0, 0, 0, missing))
            return _chunked(hidden, weight, cast, targets, self.score)


class ChunkScore(nn.Module):
    def __init__(self, vocab: int, trains_weight: bool, sums: list[Tensor]) -> None:
        super().__init__()
        self.vocab, self.trains_weight, self._sums = vocab, trains_weight, sums

    def forward(self, hidden: Tensor, weight: Tensor, targets: Tensor) -> tuple[Tensor, ...]:
        """The loss and, in training, its gradients for `hidden` and `weight`."""
        counts, columns = (targets >= 0)[:, None], targets.clamp(min=0)[:, None]
        logits = hidden @ weight.T
        if len(weight) > self.vocab:
            logits.masked_fill_(torch.arange(len(weight), device=weight.device) >= self.vocab, -torch.inf)
        log_probs = logits.log_softmax(1, dtype=torch.float32)
        del logits
        loss = -log_probs.gather(1, columns).where(counts, 0).sum()
        if not self.training:
            for some, wanted in zip(log_probs.split(CHUNK_TOKENS), targets.split(CHUNK_TOKENS), strict=True):
                self._sums.append(sums_of(some[:, : self.vocab], wanted))
            return (loss,)
        grad_logits = log_probs.exp_()
        if torch.compiler.is_compiling():  # a comparison fuses with its neighbours, and a scatter does not
            grad_logits = grad_logits - (torch.arange(len(weight), device=weight.device) == columns).float()
        else:
            grad_logits.scatter_(1, columns, grad_logits.gather(1, columns) - 1)
        grad_logits = grad_logits.to(hidden.dtype)
        hidden_grad = (grad_logits @ weight) * counts
        if not self.trains_weight:
            return loss, hidden_grad
        if hidden.dtype == torch.float16:
            return (
                loss,
                hidden_grad,
                (grad_logits.T @ (hidden * counts / FP16_HEADROOM)).float() * FP16_HEADROOM,
            )
        return loss, hidden_grad, grad_logits.T @ (hidden * counts)


class _Chunked(torch.autograd.Function):
    """The loss is a sum, so its gradients are known up to a factor while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, weight: Tensor, cast: Tensor, targets: Tensor, score: ChunkScore
    ) -> Tensor:
        size = max(MIN_CHUNK_TOKENS, CHUNK_LOGITS[hidden.device.type] // len(weight))
        count, dtype = -(-len(hidden) // size), cast.dtype
        total, hidden_grads = torch.zeros((), device=hidden.device), []
        weight_grad = torch.zeros_like(weight) if score.training and score.trains_weight else None
        for rows, wanted in zip(hidden.detach().chunk(count), targets.chunk(count), strict=True):
            # Copies, because compiled code tells views apart by their offsets.
            loss, *gradients = score(rows.to(dtype, copy=True), cast, wanted.clone())
            total += loss
            hidden_grads += gradients[:1]
            if weight_grad is not None:
                weight_grad += gradients[1][: len(weight)]
        if score.training:
            ctx.save_for_backward(torch.cat(hidden_grads).to(hidden.dtype), weight_grad)
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, weight_grad = ctx.saved_tensors
        return hidden_grad * factor, None if weight_grad is None else weight_grad * factor, None, None, None


_chunked: Callable[..., Tensor] = _Chunked.apply
