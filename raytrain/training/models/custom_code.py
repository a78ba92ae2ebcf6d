"""A spec's own functions, and the models that they build or patch. Their folder is on the import path."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn
from transformers import AutoConfig, GenerationConfig, PreTrainedModel

from raytrain.custom_metrics import NAME, log_metric
from raytrain.errors import BadInput
from raytrain.metrics import METRICS
from raytrain.spec import Spec
from raytrain.spec.sections.factories import ModelStep
from raytrain.training import compat
from raytrain.training.fast.attention import CAUSAL
from raytrain.training.models import standalone
from raytrain.training.models.building import config_text
from raytrain.training.models.standalone import RECIPE_FILE, WEIGHTS_FILE
from raytrain.training.models.stock import has_a_stock_head, is_stock
from raytrain.training.models.unpacking import buckets_of, packed_again, takes, takes_packed_rows

_EXPORTED_FIELDS = ("vocab_size", "max_position_embeddings", "bos_token_id", "eos_token_id")


@contextmanager
def blaming_own_code() -> Iterator[None]:
    try:
        yield
    except standalone.OwnCodeError as error:
        raise BadInput(str(error)) from None


def call_factory(reference: str, options: dict[str, Any] | None, *arguments: Any) -> Any:
    with blaming_own_code():
        factory = standalone.function_of(reference)
    return factory(*arguments, **(options or {}))


def import_functions(spec: Spec) -> None:
    """Those of its model. What a module does as it is imported is done once, and never undone."""
    with blaming_own_code():
        for step in spec.model_steps:
            standalone.function_of(step.function)


def build_by_steps(family: str, config: dict[str, Any], steps: Sequence[ModelStep]) -> nn.Module:
    with blaming_own_code():
        return standalone.rebuild(family, config, [step.model_dump() for step in steps], attention=CAUSAL)


def load_parent_weights(model: nn.Module, folder: Path, sizes: Sequence[int]) -> None:
    """A weight may have grown to one of `sizes`, by added tokens or positions. Those start as the mean."""
    saved = load_file(folder / WEIGHTS_FILE)
    for name, tensor in model.state_dict(keep_vars=True).items():
        if name not in saved or nn.parameter.is_lazy(tensor) or saved[name].shape == tensor.shape:
            continue
        weight = saved[name]
        for dimension, (has, needs) in enumerate(zip(weight.shape, tensor.shape, strict=False)):
            if has < needs and needs in sizes:
                mean = weight.float().mean(dimension, keepdim=True).to(weight.dtype)
                weight = torch.cat([weight, mean.repeat_interleave(needs - has, dimension)], dimension)
        if weight.shape != tensor.shape:
            shapes = f"{tuple(saved[name].shape)}, and this run's model needs {tuple(tensor.shape)}"
            raise BadInput(f"model.from has a {name} of {shapes}")
        # A buffer of that size is a mask or a table, which the code has just made for the new size.
        saved[name] = weight if isinstance(tensor, nn.Parameter) else tensor
    with blaming_own_code():
        standalone.load_weights(model, saved)


def generation_config_of(model: nn.Module, folder: Path | None) -> GenerationConfig | None:
    """Of a model that is fine-tuned, since it names the tokens that end a turn."""
    if folder and (folder / "generation_config.json").exists():
        return GenerationConfig.from_pretrained(folder)
    return getattr(model, "generation_config", None) if folder else None


def inner_of(model: Any) -> Any:
    return model.inner if isinstance(model, CustomModel) else model


def has_a_plain_head(model: Any) -> bool:
    """Whether its logits are its last hidden states times its output layer, and it has no other loss."""
    return not isinstance(model, CustomModel) or (
        model.has_a_stock_head and model.takes_packed_rows and not model.has_a_factory
    )


def heads_of(model: nn.Module, vocab: int) -> list[Tensor]:
    """The weights of its output layers: those outside its blocks that give a value for each token."""
    blocks = [each for each in model.modules() if isinstance(each, compat.GradientCheckpointingLayer)]
    in_blocks = {layer for block in blocks for layer in block.modules()}
    linear = (layer for layer in model.modules() if isinstance(layer, nn.Linear) and layer not in in_blocks)
    return [layer.weight for layer in linear if layer.out_features == vocab]


class CustomModel(nn.Module):
    """Any module that takes ids and gives logits, with as much of a transformers model as the loop needs."""

    def __init__(
        self,
        family: str,
        config: dict[str, Any],
        steps: Sequence[ModelStep],
        inner: nn.Module,
        generation_config: GenerationConfig | None = None,
    ) -> None:
        super().__init__()
        self._recipe = {"family": family, "config": config, "steps": [step.model_dump() for step in steps]}
        self.config = AutoConfig.for_model(family, **config)
        self.inner: Any = inner
        self.generation_config = generation_config or GenerationConfig(eos_token_id=self.config.eos_token_id)
        self.has_a_factory = steps[0].is_factory
        self.is_stock = is_stock(inner)
        self.has_a_stock_head = has_a_stock_head(inner)
        self.takes_packed_rows = takes_packed_rows(inner)
        self.decodes_with_a_cache = False  # until that has been seen to give the same logits
        is_from_transformers = isinstance(inner, PreTrainedModel)
        # Whoever wrote a `forward` that takes the mask means to use it, and should hear if it does not.
        self.may_be_unpacked = is_from_transformers or not self.has_a_factory
        options = ("use_cache", "output_hidden_states", "attention_mask") if is_from_transformers else ()
        self._options = {name for name in options if takes(inner, [name])}

    @property
    def device(self) -> torch.device:
        return next(self.parameters()).device

    # The fused loss needs these two, and is used only with a stock head.

    @property
    def base_model(self) -> Any:
        return self.inner.base_model

    def get_output_embeddings(self) -> Any:
        return self.inner.get_output_embeddings()

    @property
    def texts(self) -> dict[str, str]:
        """A checkpoint's files that describe it. Only a stock model is ever loaded as a stock one."""
        texts = {RECIPE_FILE: json.dumps(self._recipe, indent=2)}
        if self.is_stock:
            config = deepcopy(self.inner.config)
            config.eos_token_id = self.generation_config.eos_token_id
            return texts | {"config.json": config_text(config)}
        values = {name: getattr(self.config, name) for name in _EXPORTED_FIELDS} | {
            "model_type": standalone.OwnCodeConfig.model_type,
            "architectures": ["OwnCodeForCausalLM"],
            "auto_map": {
                "AutoConfig": f"{standalone.MODULE}.OwnCodeConfig",
                "AutoModelForCausalLM": f"{standalone.MODULE}.OwnCodeForCausalLM",
            },
        }
        loader = Path(standalone.__file__).read_text(encoding="utf-8")
        return texts | {"config.json": json.dumps(values, indent=2), f"{standalone.MODULE}.py": loader}

    def forward(
        self,
        input_ids: Tensor,
        use_cache: bool = False,
        output_hidden_states: bool = False,
        **packing: Tensor,
    ) -> Any:
        wanted = {"use_cache": False} | ({"output_hidden_states": True} if output_hidden_states else {})
        options = {name: value for name, value in wanted.items() if name in self._options}
        if packing and not self.takes_packed_rows:
            return self._forward_unpacked(input_ids, packing["position_ids"], options)
        return self._forward(input_ids, **options, **packing)

    def _forward_unpacked(self, input_ids: Tensor, position_ids: Tensor, options: dict[str, Any]) -> Any:
        buckets = list(buckets_of(input_ids, position_ids))
        outputs = []
        aux_losses = []
        for bucket in buckets:
            # With the mask, a mixture of experts does not balance its padding.
            is_masked = self.has_a_factory and "attention_mask" in self._options
            mask = {"attention_mask": bucket.is_token.long()} if is_masked else {}
            output = self._forward(bucket.ids, **options, **mask)
            outputs.append(vars(output))
            if output.aux_loss is not None:
                aux_losses.append(output.aux_loss * len(bucket.places) / input_ids.numel())
        joined = {
            name: packed_again([output.get(name) for output in outputs], buckets, input_ids.shape)
            for name in outputs[0]
        }
        return SimpleNamespace(**joined | {"aux_loss": sum(aux_losses) if aux_losses else None})

    def _forward(self, input_ids: Tensor, **arguments: Any) -> Any:
        outputs = _named(self.inner(input_ids, **arguments))
        _check_logits(outputs, (*input_ids.shape, self.config.vocab_size))
        aux_loss = outputs.get("aux_loss")
        if aux_loss is not None:
            if not _is_number(aux_loss):
                raise BadInput("the model's aux_loss must be one number, such as a mean over the tokens")
            # transformers' mixtures of experts return their balancing loss without its coefficient.
            aux_loss = getattr(getattr(self.inner, "config", None), "router_aux_loss_coef", 1) * aux_loss
        if self.training:
            for name, value in outputs.items():
                if _is_number(value) and name not in METRICS and NAME.fullmatch(name):
                    log_metric(name, value)
        return SimpleNamespace(**{**outputs, "aux_loss": aux_loss})


def _check_logits(outputs: Mapping[str, Any], shape: tuple[int, ...]) -> None:
    if "logits" not in outputs:
        found = f"only {', '.join(outputs) or 'nothing'}"
    elif not isinstance(outputs["logits"], Tensor):
        found = type(outputs["logits"]).__name__
    elif outputs["logits"].shape != shape:
        found = str(tuple(outputs["logits"].shape))
    else:
        return
    raise BadInput(f"the model gave {found}, not logits of {shape}")


def _named(output: Any) -> Mapping[str, Any]:
    if isinstance(output, Mapping):
        return output
    if hasattr(output, "_asdict"):
        return dict(output._asdict())
    if hasattr(output, "logits"):
        return {**vars(output), "logits": output.logits}
    return {"logits": output}


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
