"""What a spec costs, by arithmetic alone: nothing here builds a model."""

import math
from collections.abc import Iterator
from typing import Literal

import raytrain.spec.weights as weights
from raytrain.errors import SpecError
from raytrain.spec.intervals import MANY_POINTS, validation_interval
from raytrain.spec.schema import Spec
from raytrain.spec.sections.model import Model
from raytrain.spec.sections.objectives import TeacherSize
from raytrain.spec.sections.optimizer import Algorithm

GIB = 2**30
CUDA_CONTEXT_BYTES = 768 * 2**20
CPU_ACTIVATION_BYTES = 2 * GIB
WORKER_BYTES = 576 * 2**20  # of a process that has loaded transformers and torch's CUDA build
CUDA_HOST_BYTES = GIB  # that the CUDA libraries add to it
HOST_GRAIN = 64 * 2**20  # estimates are rounded up to it, so that like runs have one demand
# A step with this much arithmetic is taken to keep a GPU busy. Smaller ones leave room for neighbours.
SATURATING_STEP_FLOPS = 2e12
MIN_GPU_SHARE = 1 / 16
PROOF_SECONDS = 10.0  # a guess, without compiling
BYTES_PER_LOGIT = 14  # in bf16 and fp32, with their softmax and gradient
VALIDATION_BYTES_PER_LOGIT = 8
GPU_CHUNK_LOGITS, CPU_CHUNK_LOGITS = 2**27, 2**22  # that the fused loss holds at once


def vocabulary(spec: Spec) -> int:
    return spec.model.rows


def gpu_precision(spec: Spec, capability: float | None) -> Literal["bf16", "fp16", "fp32"]:
    """On a card of that compute capability. One that nobody has seen yet is taken to be recent."""
    if spec.train.precision != "auto":
        return spec.train.precision
    if capability is None or capability >= 8:
        return "bf16"
    # Weights that were trained in bf16 may overflow in fp16, and so may a spec's own code.
    return "fp16" if capability >= 7 and not (spec.model.base or spec.has_factories) else "fp32"


def attention_window(spec: Spec) -> int | None:
    kind = spec.model.kind
    usual = 4096 if "sliding_window" in kind.fields and "sliding_window" not in kind.unset else None
    window = spec.model.config.get("sliding_window", usual)
    return window if isinstance(window, int) else None


def lora_targets(model: Model) -> list[str]:
    """Raises if the spec names a layer that the family lacks."""
    known = list(weights.linear_layers(model))
    targets = (model.lora and model.lora.targets) or known
    unknown = [name for name in targets if name not in known]
    if unknown:
        raise SpecError.at(
            ("model", "lora", "targets"), f'{model.family} has no "{unknown[0]}"; it has {", ".join(known)}'
        )
    return targets


def non_embedding_parameters(spec: Spec) -> int:
    return weights.in_blocks(spec.model)


def parameters(spec: Spec) -> int:
    return weights.in_all(spec.model, vocabulary(spec), spec.train.seq_len)


def trained_parameters(spec: Spec) -> int:
    model = spec.model
    if not (model.lora and model.is_known):
        return parameters(spec)
    layers = weights.linear_layers(model)
    widths = (inputs + outputs for name in set(lora_targets(model)) for inputs, outputs, _ in layers[name])
    embeddings = model.hidden * vocabulary(spec) * (2 - model.tied) if model.lora.embeddings else 0
    return model.layers * model.lora.rank * sum(widths) + embeddings


def flops_per_step(spec: Spec) -> float:
    """Forward and backward: 6 per weight and token, plus attention (the PaLM paper's count)."""
    model = spec.model
    if not model.is_known:
        return 0.0
    multiplied = non_embedding_parameters(spec) + vocabulary(spec) * model.hidden
    attention = 12 * model.layers * model.heads * model.head_dim * spec.train.seq_len
    passes = 4 if model.lora else 6  # frozen weights get no gradient
    of_a_token = passes * multiplied + attention
    if spec.dpo:  # The reference's forward pass, which later epochs are spared.
        of_a_token += 2 * multiplied + attention // 3
    teacher = _teacher_size(spec)
    if teacher:
        of_a_token += 2 * teacher.multiplied + 4 * teacher.attention_width * spec.train.seq_len
    return float(of_a_token) * spec.tokens_per_step


def _teacher_size(spec: Spec) -> TeacherSize | None:
    return spec.distill.size if spec.distill else None


def _frozen_model_bytes(spec: Spec) -> int:
    """A teacher, or the first values of the weights that DPO trains, which are its reference."""
    teacher = _teacher_size(spec)
    if teacher:
        return 4 * teacher.parameters
    return 4 * trained_parameters(spec) if spec.dpo else 0


def _chunks_logits(spec: Spec) -> bool:
    return spec.train.fused_loss is True or bool((spec.distill or spec.dpo) and not spec.model.is_own)


def _weights_by_algorithm(spec: Spec) -> Iterator[tuple[Algorithm, int]]:
    left = trained_parameters(spec)
    sizes = {
        "all": left,
        "matrices": non_embedding_parameters(spec),
        "head": vocabulary(spec) * spec.model.hidden,
    }
    for algorithm in spec.optimizer.algorithms:
        taken = min(left, sizes[algorithm.takes])
        yield algorithm, taken
        left -= taken


def _moment_bytes(spec: Spec) -> int:
    return 4 * sum(algorithm.moments * count for algorithm, count in _weights_by_algorithm(spec))


def state_bytes(spec: Spec) -> int:
    """On each worker: fp32 weights and a 16-bit copy, gradients, moments, and any frozen model."""
    sharing = spec.resources.least_workers if spec.optimizer.shard else 1
    own = 6 * parameters(spec) + 4 * trained_parameters(spec) + _moment_bytes(spec) // sharing
    return own + _frozen_model_bytes(spec)


def checkpoint_bytes(spec: Spec) -> int:
    return (
        4 * parameters(spec) + _moment_bytes(spec) + (4 * trained_parameters(spec) if spec.model.lora else 0)
    )


def kept_bytes(spec: Spec) -> int:
    """Of all the checkpoints that a run holds at most."""
    wanted = spec.checkpoint
    interval = spec.train.eval_every if wanted.every == "auto" else wanted.every
    if wanted.goes_by_time:
        interval = 1
    elif interval == "auto":
        interval = validation_interval(spec, tokens=0)
    # The storage of a run in epochs is checked again once its steps are known, and a timed one's is a guess.
    steps = spec.last_step if spec.has_a_last_step or spec.is_endless else MANY_POINTS * interval
    regular = -(-steps // interval)
    count = (regular if wanted.keep == "all" else min(regular, wanted.keep)) + (wanted.best and regular > 1)
    return min(2**62, checkpoint_bytes(spec) * (count + sum(step < spec.last_step for step in wanted.at)))


def _bytes_per_logit(spec: Spec) -> int:
    """A CUDA graph keeps the step's memory to itself, so the warm-up of a validation needs its own."""
    of_a_step = BYTES_PER_LOGIT * (2 if spec.distill else 1)
    return of_a_step + (VALIDATION_BYTES_PER_LOGIT if spec.train.cuda_graph is True else 0)


def sequence_bytes(spec: Spec) -> int:
    """The activations and logits that one sequence holds until its backward pass."""
    model = spec.model
    width = 4 if spec.train.precision == "fp32" else 2
    normed = model.kind.norms * model.hidden
    normed += (model.heads + model.kv_heads) * model.head_dim if model.kind.qk_norm else 0
    block = 8 * normed + width * (9 * model.hidden + (4 if model.kind.is_gated else 3) * model.ffn)
    recomputed = spec.train.activation_checkpointing
    blocks = block + 4 * model.hidden * model.layers if recomputed else block * model.layers
    teacher = _teacher_size(spec)
    if teacher:  # Its pass comes first, holds one block at a time, and leaves only its last states.
        blocks = max(blocks, width * (9 * teacher.hidden + 4 * teacher.ffn)) + 4 * teacher.hidden
    logits = 0 if _chunks_logits(spec) else vocabulary(spec)
    return max(1, spec.train.seq_len * (blocks + _bytes_per_logit(spec) * logits))


def _fixed_gpu_bytes(spec: Spec) -> int:
    """Whatever the micro-batch."""
    chunk = min(GPU_CHUNK_LOGITS, spec.tokens_per_step * vocabulary(spec))
    needed = state_bytes(spec) + (_bytes_per_logit(spec) * chunk if _chunks_logits(spec) else 0)
    if spec.resources.least_workers > 1:  # DDP's buckets
        needed += 4 * trained_parameters(spec)
    if spec.model.lora and spec.train.precision != "fp32":  # the frozen blocks have only their 16-bit copy
        needed -= 4 * non_embedding_parameters(spec)
    return needed


def worker_batch_size(spec: Spec) -> int:
    return math.ceil(spec.train.batch_size / spec.resources.least_workers)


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


def gpu_load(spec: Spec) -> float:
    """The share of a GPU's time that one worker can use."""
    if spec.train.time:  # A neighbour on its GPU would take some of its steps.
        return 1.0
    return min(
        1.0, max(MIN_GPU_SHARE, flops_per_step(spec) / spec.resources.least_workers / SATURATING_STEP_FLOPS)
    )


def repays_a_proof(spec: Spec, steps: int) -> bool:
    """Whether so many plain steps on a GPU would take longer than proving a faster path."""
    return steps * (0.01 + flops_per_step(spec) / spec.resources.least_workers / 5e13) > PROOF_SECONDS


def host_bytes(spec: Spec) -> int:
    """The host memory of one worker, for a spec whose `resources.gpu` is a number."""
    if spec.resources.gpu:  # the model is built on the host, and a checkpoint passes through it
        needed = CUDA_HOST_BYTES + checkpoint_bytes(spec) + (4 * parameters(spec) if spec.model.lora else 0)
        needed += _frozen_model_bytes(spec) if spec.distill else 0
    else:
        spec = as_on_the_cpu(spec)
        chunk = max(CPU_CHUNK_LOGITS, 256 * vocabulary(spec)) if _chunks_logits(spec) else 0
        logits = (
            BYTES_PER_LOGIT * (2 if spec.distill else 1) * min(chunk, spec.tokens_per_step * vocabulary(spec))
        )
        activations = micro_batch_size(spec, CPU_ACTIVATION_BYTES) * sequence_bytes(spec)
        scratch = 4 * max(algorithm.scratch * count for algorithm, count in _weights_by_algorithm(spec))
        needed = state_bytes(spec) + scratch + int(1.2 * (activations + logits))
    return math.ceil((WORKER_BYTES + needed) / HOST_GRAIN) * HOST_GRAIN


def as_on_the_cpu(spec: Spec) -> Spec:
    """With the loss that `auto` takes there. A precision of `auto` counts as fp32, the larger."""
    train = spec.train.model_copy()
    if train.fused_loss == "auto":
        train.fused_loss = train.precision != "fp16" and spec.may_fuse_loss
    if train.precision == "auto":
        train.precision = "fp32"
    return spec.model_copy(update={"train": train})


def kv_cache_budget(parameters: int) -> int:
    """The bytes for a batch of written answers. Past the weights' own size, a larger batch gains little."""
    return max(2**27, 4 * parameters)
