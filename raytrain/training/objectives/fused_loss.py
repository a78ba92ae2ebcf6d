"""The next token's cross-entropy, fused with the output layer: it holds one chunk's logits at a time."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from raytrain.training.objectives.next_token import NextToken, targets_of
from raytrain.training.objectives.token_metrics import accuracy_and_entropy, in_chunks

CHUNK_LOGITS = {"cpu": 2**22, "cuda": 2**27}
MIN_CHUNK_TOKENS = 256  # Every chunk reads the whole output layer and adds to its gradient.
VOCAB_MULTIPLE = {"cpu": 1, "cuda": 64}  # Tensor cores are several times slower on other widths.
FP16_HEADROOM = 64.0  # The loss scale does not guard the sum over a chunk's tokens from overflowing.


class FusedLoss(NextToken):
    def __init__(self, model: Any, packed: bool = False, masked_id: int | None = None) -> None:
        super().__init__(model, packed, masked_id)
        head = model.get_output_embeddings().weight
        self.chunk_loss = ChunkLoss(vocab=len(head), trains_head=head.requires_grad)

    def forward(self, rows: Tensor) -> Tensor:
        return self.fused_loss(rows)

    def fused_loss(
        self, rows: Tensor, per_token: Sequence[Tensor] = (), shared: Sequence[Tensor] = ()
    ) -> Tensor:
        """The chunk's loss also gets its part of each of `per_token`, and all of each of `shared`."""
        hidden = self._last_hidden_states(rows)
        targets = targets_of(rows)
        head = self.model.get_output_embeddings().weight
        dtype = _autocast_dtype(rows.device) or head.dtype
        with torch.autocast(rows.device.type, enabled=False):
            cast_head = head.detach().to(dtype)
            self.keep_for_metrics(hidden, targets, cast_head)
            shared = [each.to(dtype) for each in shared]
            return _chunked_loss(
                hidden, head, padded_head(cast_head), self.chunk_loss, [targets, *per_token], shared
            )

    def validation_sums(self, rows: Tensor) -> Tensor:
        hidden = self._last_hidden_states(rows).detach()
        targets = targets_of(rows)
        head = self.model.get_output_embeddings().weight
        vocab = len(head)
        dtype = _autocast_dtype(rows.device) or head.dtype
        loss = torch.zeros((), device=rows.device)
        parts = []
        with torch.autocast(rows.device.type, enabled=False):
            cast_head = padded_head(head.detach().to(dtype))
            for chunk, chunk_targets in _copied_chunks(vocab, dtype, hidden, targets):
                log_probs = _log_probs(chunk, cast_head, vocab)
                loss += _summed_loss(log_probs, chunk_targets)
                parts += [
                    accuracy_and_entropy(some[:, :vocab], some_targets)
                    for some, some_targets in in_chunks(log_probs, chunk_targets)
                ]
                del log_probs  # Otherwise two chunks' logits would be held at once.
        return torch.cat([loss[None], torch.stack(parts).sum(0)])

    def _last_hidden_states(self, rows: Tensor) -> Tensor:
        states: Tensor = self.model.base_model(**self.inputs(rows)).last_hidden_state
        return states.flatten(0, 1)


class ChunkLoss(nn.Module):
    """It is a module so that it can be compiled, as the model's blocks are."""

    def __init__(self, vocab: int, trains_head: bool) -> None:
        super().__init__()
        self.vocab = vocab
        self.trains_head = trains_head

    def loss_and_gradient(self, log_probs: Tensor, targets: Tensor, *more: Tensor) -> tuple[Tensor, Tensor]:
        """The summed loss, and its gradient for the logits, which takes the memory of `log_probs`."""
        columns = targets.clamp(min=0)[:, None]
        loss = _summed_loss(log_probs, targets)
        # The logits' gradient is the softmax, less 1 at the target.
        grad_logits = log_probs.exp_()
        if torch.compiler.is_compiling():  # A comparison fuses with its neighbours, and a scatter does not.
            ids = torch.arange(grad_logits.shape[1], device=grad_logits.device)
            return loss, grad_logits - (ids == columns).float()
        return loss, grad_logits.scatter_(1, columns, grad_logits.gather(1, columns) - 1)

    def forward(self, hidden: Tensor, head: Tensor, targets: Tensor, *more: Tensor) -> tuple[Tensor, ...]:
        """The loss, its gradient for `hidden`, and that for `head` unless the head is frozen."""
        has_loss = (targets >= 0)[:, None]
        loss, grad_logits = self.loss_and_gradient(_log_probs(hidden, head, self.vocab), targets, *more)
        grad_logits = grad_logits.to(hidden.dtype)
        hidden_grad = (grad_logits @ head) * has_loss
        if not self.trains_head:
            return loss, hidden_grad
        if hidden.dtype == torch.float16:
            head_grad = (grad_logits.T @ (hidden * has_loss / FP16_HEADROOM)).float() * FP16_HEADROOM
        else:
            head_grad = grad_logits.T @ (hidden * has_loss)
        return loss, hidden_grad, head_grad


class _ChunkedLoss(torch.autograd.Function):
    """The loss is a sum, so its gradients are known up to a factor while each chunk's logits are at hand."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        head: Tensor,
        cast_head: Tensor,
        chunk_loss: ChunkLoss,
        per_token: Sequence[Tensor],
        shared: Sequence[Tensor],
    ) -> Tensor:
        total = torch.zeros((), device=hidden.device)
        hidden_grads = []
        head_grad = torch.zeros_like(head) if chunk_loss.trains_head else None
        for chunk, *of_its_tokens in _copied_chunks(len(head), cast_head.dtype, hidden.detach(), *per_token):
            loss, *gradients = chunk_loss(chunk, cast_head, *of_its_tokens, *shared)
            total += loss
            hidden_grads.append(gradients[0])
            if head_grad is not None:
                head_grad += gradients[1][: len(head)]
        ctx.save_for_backward(torch.cat(hidden_grads).to(hidden.dtype), head_grad)
        return total

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        hidden_grad, head_grad = ctx.saved_tensors
        if head_grad is not None:
            head_grad = head_grad * factor
        return hidden_grad * factor, head_grad, None, None, None, None


_chunked_loss: Callable[..., Tensor] = _ChunkedLoss.apply


def _autocast_dtype(device: torch.device) -> torch.dtype | None:
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None


def padded_head(head: Tensor) -> Tensor:
    missing_rows = -len(head) % VOCAB_MULTIPLE[head.device.type]
    return functional.pad(head, (0, 0, 0, missing_rows)) if missing_rows else head


def chunks_of(vocab: int, *per_token: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Cuts each tensor alike, into as few tokens at a time as keep their logits small."""
    first = per_token[0]
    most_tokens = max(MIN_CHUNK_TOKENS, CHUNK_LOGITS[first.device.type] // vocab)
    count = max(1, math.ceil(len(first) / most_tokens))
    return zip(*(each.chunk(count) for each in per_token), strict=True)


def _copied_chunks(vocab: int, dtype: torch.dtype, *per_token: Tensor) -> Iterator[list[Tensor]]:
    """Compiled code tells views apart by their offsets, and would recompile for each."""
    for chunk in chunks_of(vocab, *per_token):
        yield [each.to(dtype if each.is_floating_point() else each.dtype, copy=True) for each in chunk]


def _log_probs(hidden: Tensor, head: Tensor, vocab: int) -> Tensor:
    """The head's rows past `vocab` are padding, and get no probability."""
    logits = hidden @ head.T
    if len(head) > vocab:
        logits.masked_fill_(torch.arange(len(head), device=head.device) >= vocab, -torch.inf)
    return logits.log_softmax(1, dtype=torch.float32)


def _summed_loss(log_probs: Tensor, targets: Tensor) -> Tensor:
    of_targets = log_probs.gather(1, targets.clamp(min=0)[:, None])
    return -of_targets.where((targets >= 0)[:, None], 0).sum()
