"""The recipe `tuned`: defaults that follow from a model's width and its budget.

docs/recipes.md gives the reasons. Once a recipe is released its numbers never change.
"""

import math
from typing import TYPE_CHECKING

from raytrain.spec.sections.model import Model
from raytrain.spec.sections.optimizer import in_steps

if TYPE_CHECKING:
    from raytrain.spec.schema import Spec

BASE_WIDTH = 128  # at which the scales of the rates hold as they are written here
LR = 1.2e-2
EMBEDDING_SCALE = 16.0
ADAMW_MATRIX_SCALE, ADAMW_HEAD_SCALE = 0.2, 0.4  # where the spec leaves these to AdamW
FIRST_BETA = 0.7
SECOND_MOMENT_TOKENS = 200_000
LEAST_SECOND_BETA = 0.95
INIT, EMBEDDING_INIT, EMBEDDING_OFFSET = 0.4, 1.0, 4.0  # the first is over the root of the width
BATCH_AT_A_MILLION = 1800  # tokens in a step
WARMUP_STEPS = 20
DECAY_START = 0.3
LEAST_HEAD_WIDTH = 32


def choose_architecture(model: Model) -> None:
    model.default(family="qwen3")
    model.config = {"tie_word_embeddings": False} | model.config


def choose_heads(model: Model) -> None:
    """A narrow model has fewer than the usual four, since narrow heads are slow."""
    if not (model.preset or model.kv_heads) and model.hidden and model.hidden < 4 * LEAST_HEAD_WIDTH:
        fitting = (n for n in (3, 2) if model.hidden >= n * LEAST_HEAD_WIDTH and model.hidden % (2 * n) == 0)
        model.default(heads=next(fitting, 1))


def choose_first_weights(model: Model) -> None:
    """Blocks and a head that start at zero add nothing until they have learnt something."""
    model.default(init=_tidy(INIT / math.sqrt(model.hidden)))
    if model.factory:  # It draws its own weights, and its config has only `init`.
        return
    model.default(output_init=0.0)
    if not model.tied:
        model.default(embedding_init=EMBEDDING_INIT, embedding_offset=EMBEDDING_OFFSET, head_init=0.0)


def batch_size(tokens: int, seq_len: int) -> int:
    """In powers of two, so that near budgets take the same first steps and can share them."""
    return int(2 ** max(0, round(math.log2(BATCH_AT_A_MILLION * math.sqrt(tokens / 1e6) / seq_len))))


def choose_optimizer(spec: "Spec") -> None:
    """A matrix's step is scaled so that it changes the layer's output equally at any width."""
    optimizer = spec.optimizer
    narrowness = BASE_WIDTH / spec.model.hidden
    second_beta = max(LEAST_SECOND_BETA, 1 - _tidy(max(256, spec.tokens_per_step) / SECOND_MOMENT_TOKENS))
    optimizer.default(name="muon", lr=LR, betas=(FIRST_BETA, round(second_beta, 5)))
    matrices = math.sqrt(narrowness) if optimizer.name == "muon" else ADAMW_MATRIX_SCALE * narrowness
    if optimizer.name == "muon" and not spec.model.tied:
        optimizer.default(muon_head=True)
    head = _tidy(matrices if optimizer.muon_head else ADAMW_HEAD_SCALE * narrowness)
    optimizer.default(matrix_lr_scale=_tidy(matrices))
    optimizer.default(embedding_lr_scale=head if spec.model.tied else EMBEDDING_SCALE)
    if not spec.model.tied:
        optimizer.default(head_lr_scale=head)


def choose_schedule(spec: "Spec") -> None:
    schedule = spec.schedule
    steps = None if spec.train.time else spec.planned_steps
    schedule.default(kind="wsd", warmup=min(WARMUP_STEPS, steps // 5) if steps else WARMUP_STEPS, min_lr=0.0)
    if schedule.kind == "wsd" and schedule.decay_steps is None and steps:
        warmup = in_steps(schedule.warmup, steps)
        schedule.default(decay_start=DECAY_START if warmup <= DECAY_START * steps else warmup)
    elif schedule.kind == "wsd" and schedule.decay_steps is None and spec.train.time:
        schedule.default(decay_start=schedule.warmup if DECAY_START < schedule.warmup < 1 else DECAY_START)


def _tidy(value: float) -> float:
    return float(f"{value:.3g}")
