"""From a spec and a step plan to a learner."""

import pkgutil
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel

from raytrain.spec import Spec
from raytrain.spec.configs import config_of
from raytrain.spec.sections.optimizer import SCALES
from raytrain.spec.sections.train import LossScale
from raytrain.spec.step_plans import plan_of
from raytrain.training import compat
from raytrain.training.devices import DTYPES, exclusively, tf32
from raytrain.training.models.building import build_model, load_model, name_stop_tokens
from raytrain.training.models.custom_code import (
    CustomModel,
    build_by_steps,
    call_factory,
    generation_config_of,
    inner_of,
    load_parent_weights,
)
from raytrain.training.models.patching import patched
from raytrain.training.objectives.base import Objective
from raytrain.training.objectives.custom import CustomLoss
from raytrain.training.objectives.fused_loss import FusedLoss
from raytrain.training.objectives.next_token import NextToken
from raytrain.training.optim.custom import CustomOptimizer
from raytrain.training.optim.loss_scaling import LossScaleConfig
from raytrain.training.optim.optimizer import ModelOptimizer, OptimizerConfig, OptimizerPart, RateScales
from raytrain.training.process_group import ProcessGroup
from raytrain.training.step import Learner, StepConfig
from raytrain.types.fast_paths import StepPlan

# Where LoRA's frozen weights are held in 16 bits. The host keeps them in fp32 anyway, for the export.
NARROW_BASE_ON = ("cuda",)


def build_learner(
    spec: Spec,
    eos_id: int | None,
    device: torch.device,
    process_group: ProcessGroup,
    weights: Path | None = None,
    packed: bool = False,
    stop_ids: Sequence[int] = (),
    plan: StepPlan | None = None,
    teacher: Path | None = None,
) -> Learner:
    """`weights` and `teacher` are folders of models. The plan is by default that of the spec's keys."""
    plan = plan or plan_of(spec)
    with exclusively():
        model = _build_model(spec, plan, eos_id, weights)
        if spec.model.lora and plan.precision != "fp32" and device.type in NARROW_BASE_ON:
            from raytrain.training.models.lora import narrow_base

            narrow_base(inner_of(model), DTYPES[plan.precision])
        model.to(device)
    config = _step_config(spec, plan, device, model)
    if config.tf32:
        # The rotary embedding's angles need all of fp32's digits.
        for rotary in compat.rotary_embeddings(model):
            rotary.forward = tf32(False)(rotary.forward)
    optimizer = _build_optimizer(spec, plan, model, process_group)
    objective = _objective_class(spec, plan).from_spec(spec, model, plan, packed, eos_id)
    if teacher:
        objective.load_teacher(teacher)
    name_stop_tokens(model, stop_ids if eos_id is None else [eos_id, *stop_ids])
    return Learner(objective, optimizer, plan, config, process_group)


def _build_model(spec: Spec, plan: StepPlan, eos_id: int | None, weights: Path | None) -> Any:
    if spec.model.is_own:
        model = build_own_model(spec, eos_id, weights)
    else:
        model = _stock_model(spec, config_of(spec, eos_id), weights)
        _adapt(model, spec)
    if spec.model.has_a_factory:
        return model
    # A patch may have put the family's model into a module of its own.
    family_model = next((each for each in model.modules() if isinstance(each, PreTrainedModel)), None)
    if family_model is not None:
        compat.skip_host_checks(family_model, spec.train.seq_len)
        if plan.activation_checkpointing:
            compat.enable_activation_checkpointing(family_model)
    return model


def build_own_model(spec: Spec, eos_id: int | None, weights: Path | None) -> CustomModel:
    settings = spec.model
    config = config_of(spec, eos_id)
    steps = spec.model_steps
    if settings.factory:
        model = build_by_steps(settings.family, config, steps)
    elif settings.inherited:
        assert weights
        model = build_by_steps(settings.family, config, settings.inherited)
        load_parent_weights(model, weights, sizes=(settings.rows, config[settings.kind.context_field]))
    else:
        model = _stock_model(spec, config, weights)
    generation_config = generation_config_of(model, weights)
    old_weights = set(model.parameters())
    if settings.patch:
        model = patched(model, steps[-1], settings)
    own = CustomModel(settings.family, config, steps, model, generation_config)
    new_weights = [each for each in model.parameters() if each.requires_grad and each not in old_weights]
    _adapt(model, spec, also_trained=new_weights)
    return own


def _stock_model(spec: Spec, config: dict[str, Any], weights: Path | None) -> Any:
    settings = spec.model
    if weights:
        return load_model(settings.family, config, weights, settings.keep_layers)
    return build_model(
        settings.family,
        config,
        spec.train.seed,
        output_std=None if settings.output_init is None else settings.deviation(settings.output_init),
        embedding_std=settings.embedding_init,
        head_std=settings.head_init,
        embedding_offset=settings.embedding_offset,
    )


def _adapt(model: Any, spec: Spec, also_trained: Sequence[torch.Tensor] = ()) -> None:
    if spec.model.lora:
        from raytrain.training.models.lora import adapt  # peft takes seconds to import.

        adapt(model, spec, also_trained)


def _step_config(spec: Spec, plan: StepPlan, device: torch.device, model: Any) -> StepConfig:
    loss_scale = None
    if plan.precision == "fp16":
        loss_scale = LossScaleConfig(**dict(spec.train.loss_scale or LossScale()))
    may_round = not (spec.train.deterministic or spec.has_factories)
    is_changed = spec.model.is_own and not model.is_stock
    return StepConfig(
        tokens=spec.tokens_per_step,
        clip=spec.optimizer.clip,
        seed=spec.train.seed,
        loss_scale=loss_scale,
        tf32=device.type == "cuda" and plan.precision == "fp32" and may_round,
        has_a_training_mode=spec.has_dropout or spec.has_factories or is_changed,
    )


def _build_optimizer(spec: Spec, plan: StepPlan, model: Any, process_group: ProcessGroup) -> ModelOptimizer:
    settings = spec.optimizer
    if settings.factory:
        built = call_factory(settings.factory, settings.options, inner_of(model))
        return CustomOptimizer(model, built)
    parts = []
    for algorithm in settings.algorithms:
        arguments = algorithm.arguments(settings, plan.precision)
        build = partial(pkgutil.resolve_name(algorithm.target), **arguments)
        parts.append(OptimizerPart(build, algorithm.takes, algorithm.reads_found_inf))
    scales = RateScales(*(getattr(settings, key) or 1.0 for key in SCALES))
    config = OptimizerConfig(parts, settings.weight_decay, settings.shard, scales)
    return ModelOptimizer(model, config, process_group)


def _objective_class(spec: Spec, plan: StepPlan) -> type[Objective]:
    if spec.objectives:
        (section,) = spec.objectives.values()
        named: type[Objective] = pkgutil.resolve_name(section.objective)
        return named
    if plan.uses("fused_loss"):
        return FusedLoss
    return CustomLoss if spec.model.is_own else NextToken
