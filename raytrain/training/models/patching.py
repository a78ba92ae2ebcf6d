"""Applies a spec's patch, and keeps what own code does to the libraries from piling up."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig

from raytrain.spec.sections.factories import ModelStep
from raytrain.spec.sections.model import Model
from raytrain.training.models.building import OUTPUT_PROJECTIONS
from raytrain.training.models.custom_code import blaming_own_code, heads_of
from raytrain.training.models.standalone import apply_step

_LIBRARY_MODULES = ("torch.nn.modules.", "torch.nn.functional", "transformers.activations")


def patched(model: nn.Module, step: ModelStep, settings: Model) -> nn.Module:
    """A new layer whose weights the patch leaves as torch drew them gets the recipe's for its role."""
    with _noting_first_draws() as first_draws, blaming_own_code():
        model = apply_step(step.model_dump(), model)
    if settings.init is None:  # The model is pretrained, and has no recipe.
        return model
    heads = heads_of(model, settings.rows)
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear | nn.Embedding) and layer in first_draws:
            is_head = any(layer.weight is head for head in heads)
            _redraw(layer, first_draws[layer], _deviation(name, layer, is_head, settings))
    return model


@contextmanager
def _noting_first_draws() -> Iterator[dict[nn.Module, dict[str, Tensor]]]:
    """Of the layers that are made meanwhile."""
    draws: dict[nn.Module, dict[str, Tensor]] = {}

    def noting(reset: Callable[[Any], None]) -> Callable[[Any], None]:
        def reset_and_note(layer: nn.Module) -> None:
            reset(layer)
            weights = layer.named_parameters()
            draws[layer] = {
                name: each.detach().clone() for name, each in weights if not nn.parameter.is_lazy(each)
            }

        return reset_and_note

    kinds: tuple[Any, ...] = (nn.Linear, nn.Embedding)
    originals = {kind: kind.reset_parameters for kind in kinds}
    for kind, reset in originals.items():
        kind.reset_parameters = noting(reset)
    try:
        yield draws
    finally:
        for kind, reset in originals.items():
            kind.reset_parameters = reset


def _deviation(name: str, layer: nn.Module, is_head: bool, settings: Model) -> float:
    of_its_role: float | str | None = None
    if isinstance(layer, nn.Embedding):
        of_its_role = settings.embedding_init
    elif is_head:
        of_its_role = settings.head_init
    elif name.rpartition(".")[2] in OUTPUT_PROJECTIONS:
        of_its_role = settings.output_init
    return settings.deviation((settings.init or 0.0) if of_its_role is None else of_its_role)


def _redraw(layer: nn.Module, first_draws: dict[str, Tensor], deviation: float) -> None:
    for name, weight in layer.named_parameters(recurse=False):
        if name not in first_draws or not torch.equal(weight, first_draws[name]):
            continue
        if name == "bias":
            nn.init.zeros_(weight)
        else:
            nn.init.normal_(weight, std=deviation)


@contextmanager
def libraries_restored(family: str) -> Iterator[None]:
    """Own code may replace a function of a layer's class or module, which then holds for every model.

    Applied twice, such a patch could wrap itself. So it is undone once its model has been used.
    """
    MODEL_FOR_CAUSAL_LM_MAPPING[type(AutoConfig.for_model(family))]  # This imports the family's module.
    modules = [module for name, module in list(sys.modules.items()) if _defines_layers(name)]
    classes = [
        member
        for module in modules
        for member in vars(module).values()
        if isinstance(member, type) and member.__module__ == module.__name__
    ]
    before = [(owner, dict(vars(owner))) for owner in (*modules, *classes)]
    try:
        yield
    finally:
        for owner, members in before:
            _restore(owner, members)


def _defines_layers(module: str) -> bool:
    is_a_family = module.startswith("transformers.models.") and ".modeling_" in module
    return module.startswith(_LIBRARY_MODULES) or (is_a_family and ".auto." not in module)


def _restore(owner: object, members: dict[str, Any]) -> None:
    for name, member in list(vars(owner).items()):
        if not callable(member) or members.get(name) is member:
            continue
        if name in members:
            setattr(owner, name, members[name])
        else:
            delattr(owner, name)
