"""What a spec says about its steps: their shape, and the plan that its resolved keys stand for."""

import hashlib
import json

from raytrain.spec import cost
from raytrain.spec.configs import config_of
from raytrain.spec.schema import Spec
from raytrain.spec.sections.train import LossScale
from raytrain.types.fast_paths import FAST_PATHS, StepPlan


def automatic_paths(spec: Spec) -> tuple[str, ...]:
    return tuple(name for name in FAST_PATHS if getattr(spec.train, name) == "auto")


def plan_of(spec: Spec) -> StepPlan:
    """A key that is still `auto` counts as the plain path, in fp32."""
    train = spec.train
    return StepPlan(
        precision="fp32" if train.precision == "auto" else train.precision,
        micro_batch_size=cost.micro_batch_size(spec, cost.CPU_ACTIVATION_BYTES),
        activation_checkpointing=train.activation_checkpointing,
        fast_paths=tuple(name for name in FAST_PATHS if getattr(train, name) is True),
    )


def with_plan(spec: Spec, plan: StepPlan) -> Spec:
    """A copy with no `auto` left in its steps. A run stores it, so that later attempts have the same plan."""
    resolved = spec.model_copy(deep=True)
    train = resolved.train
    train.precision = plan.precision
    train.activation_checkpointing = plan.activation_checkpointing
    # A plan's micro-batch is cut to one worker's batch, and a resume on fewer workers may use all of it.
    if train.micro_batch_size == "auto":
        train.micro_batch_size = plan.micro_batch_size
    if plan.precision == "fp16":
        train.loss_scale = train.loss_scale or LossScale()
    for name in FAST_PATHS:
        setattr(train, name, plan.uses(name))
    return resolved


def shape_of(spec: Spec, *more: object) -> str:
    """A hash that is equal for runs whose steps, under one plan, launch the same kernels on the same sizes.

    Such runs can share a proof, a measure of memory and compiled code. `more` is what else must be equal.
    """
    model = spec.model
    # Sweeps vary these, and no tensor's size depends on them.
    ignored = {"initializer_range", *model.kind.dropout_fields}
    config = {key: value for key, value in config_of(spec, eos_id=None).items() if key not in ignored}
    own_steps = [step.model_dump(exclude={"seed"}) for step in spec.model_steps]
    shape: dict[str, object] = {
        "model": [model.family, config],
        "own code": [spec.code, own_steps] if own_steps else None,
        "lora": model.lora.model_dump(include={"rank", "targets", "embeddings"}) if model.lora else None,
        "objective": list(spec.objectives),
        "teacher": spec.distill.model_dump(exclude={"teacher"}) if spec.distill else None,
        "optimizer": [[each.target for each in spec.optimizer.algorithms], spec.optimizer.shard],
        "batch": [spec.train.seq_len, spec.train.batch_size, spec.resources.least_workers],
        "deterministic": spec.train.deterministic,
        "more": more,
    }
    return hashlib.sha256(json.dumps(shape, sort_keys=True).encode()).hexdigest()[:24]
