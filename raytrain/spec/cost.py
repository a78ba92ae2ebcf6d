"""What a spec costs, by arithmetic alone: nothing here builds a model."""

import math

from raytrain.spec.schema import Spec

GIB = 2**30
CUDA_CONTEXT_BYTES = 768 * 2**20
CPU_ACTIVATION_BYTES = 2 * GIB
# A step with this much arithmetic is taken to keep a GPU busy. Smaller ones leave room for neighbours.
SATURATING_STEP_FLOPS = 2e12
MIN_GPU_SHARE = 1 / 16
BYTES_PER_LOGIT = 14  # in bf16 and fp32, with their softmax and gradient
GPU_CHUNK_LOGITS = 2**27  # that the fused loss holds at once


def vocabulary(spec: Spec) -> int:
    """A Hub tokenizer's size is unknown until it is loaded; until then, assume the preset's."""
    return spec.model.vocab or spec.model.defaults.vocab


def parameters(spec: Spec) -> int:
    model = spec.model
    queries, keys = model.heads * model.head_dim, model.kv_heads * model.head_dim
    block = model.hidden * (2 * queries + 2 * keys + 3 * model.ffn + 2)
    if model.config.get("attention_bias"):
        block += queries + 2 * keys + model.hidden
    if model.config.get("mlp_bias"):
        block += 2 * model.ffn + model.hidden
    embeddings = vocabulary(spec) * model.hidden * (1 if model.tied else 2)
    return model.layers * block + model.hidden + embeddings


def flops_per_step(spec: Spec) -> float:
    """Forward and backward: 6 per weight and token, plus attention (the PaLM paper's count)."""
    model = spec.model
    lookup_only = 0 if model.tied else vocabulary(spec) * model.hidden
    attention = 12 * model.layers * model.heads * model.head_dim * spec.train.seq_len
    return float(6 * (parameters(spec) - lookup_only) + attention) * spec.tokens_per_step


def state_bytes(spec: Spec) -> int:
    """fp32 weights, gradients and two Adam moments, and a bf16 copy of the weights."""
    return 18 * parameters(spec)


def sequence_bytes(spec: Spec) -> int:
    """The activations and logits that one sequence holds until its backward pass."""
    model = spec.model
    width = 4 if spec.train.precision == "fp32" else 2
    block = 16 * model.hidden + width * (9 * model.hidden + 4 * model.ffn)
    logits = 0 if spec.train.fused_loss is True else vocabulary(spec)
    return spec.train.seq_len * (model.layers * block + BYTES_PER_LOGIT * logits)


def _fixed_gpu_bytes(spec: Spec) -> int:
    """Whatever the micro-batch."""
    chunk = min(GPU_CHUNK_LOGITS, spec.tokens_per_step * vocabulary(spec))
    return state_bytes(spec) + (BYTES_PER_LOGIT * chunk if spec.train.fused_loss is True else 0)


def worker_batch_size(spec: Spec) -> int:
    return math.ceil(spec.train.batch_size / spec.resources.workers)


def micro_batch_size(spec: Spec, activation_bytes: float) -> int:
    """The spec's own, or the largest that fits and cuts a worker's batch into even passes."""
    batch = worker_batch_size(spec)
    if spec.train.micro_batch_size != "auto":
        return min(batch, spec.train.micro_batch_size)
    fitting = max(1, int(activation_bytes // sequence_bytes(spec)))
    return math.ceil(batch / math.ceil(batch / fitting))


def gpu_bytes(spec: Spec, micro_batch: int) -> int:
    """The GPU memory of one worker, with a fifth to spare for the allocator."""
    return CUDA_CONTEXT_BYTES + int(1.2 * (_fixed_gpu_bytes(spec) + micro_batch * sequence_bytes(spec)))


def gpu_activation_bytes(spec: Spec, granted_bytes: float) -> float:
    """The inverse of `gpu_bytes`: what a grant leaves for activations."""
    return (granted_bytes - CUDA_CONTEXT_BYTES) / 1.2 - _fixed_gpu_bytes(spec) + 1


def gpu_load(spec: Spec) -> float:
    """The share of a GPU's time that one worker can use."""
    return min(1.0, max(MIN_GPU_SHARE, flops_per_step(spec) / spec.resources.workers / SATURATING_STEP_FLOPS))
