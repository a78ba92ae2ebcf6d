"""A model and its tokenizer from a folder, to be scored or talked to."""

import json
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from inspect import signature
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    AutoTokenizer,
    DynamicCache,
    GenerationConfig,
    PreTrainedConfig,
)
from transformers.utils import logging

from raytrain.errors import BadInput
from raytrain.spec.families import FAMILIES
from raytrain.spec.sections.factories import ModelStep
from raytrain.training.fast.attention import CAUSAL
from raytrain.training.models.building import WEIGHTS_ONLY
from raytrain.training.models.custom_code import CustomModel, blaming_own_code, build_by_steps
from raytrain.training.models.patching import libraries_restored
from raytrain.training.models.standalone import (
    CODE_FILE,
    RECIPE_FILE,
    WEIGHTS_FILE,
    import_from,
    load_weights,
)

USUAL_POSITIONS = 2048  # for a model that states none, as lm-eval assumes
CACHE_TRIAL_TOKENS = 256
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")


def load_tokenizer(folder: Path) -> Any:
    if not (folder / "tokenizer.json").exists():
        raise BadInput("this run has no tokenizer, so it knows no text")
    logging.set_verbosity_error()
    # Given the model's config, transformers would put its family's own split in place of the trained one.
    return AutoTokenizer.from_pretrained(folder, config=PreTrainedConfig(), trust_remote_code=False)


@contextmanager
def exported_for_a_while(folder: Path, *, with_its_code: bool) -> Iterator[Any]:
    """For a process that goes on to other models, which must not get what this one's code has replaced."""
    with libraries_restored(_recipe_in(folder)["family"]) if with_its_code else nullcontext():
        yield load_exported(folder, with_its_code=with_its_code)


def load_exported(folder: Path, *, with_its_code: bool = False) -> Any:
    """In fp32, so that its scores do not depend on the device."""
    logging.disable_progress_bar()
    if with_its_code:
        return _load_own_model(folder)
    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
        answer: Any = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=torch.float32,
            output_loading_info=True,
            attn_implementation=CAUSAL if _is_known(config) else None,
            **WEIGHTS_ONLY,
        )
    except (MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # transformers reports a bad model with any type
        raise BadInput(f"transformers cannot load it: {' '.join(str(error).split())[:400]}") from error
    model, loading_info = answer
    missing = sorted(loading_info["missing_keys"])
    if missing:
        raise BadInput(f"it has no weights for {len(missing)} tensors, such as {missing[0]}")
    return model.eval()


def _recipe_in(folder: Path) -> dict[str, Any]:
    recipe: dict[str, Any] = json.loads((folder / RECIPE_FILE).read_bytes())
    if "factory" in recipe:  # Releases before 0.3.0 had no patches.
        step = {"function": recipe["factory"], "options": recipe["options"], "seed": 0, "is_factory": True}
        recipe["steps"] = [step]
    return recipe


def _load_own_model(folder: Path) -> CustomModel:
    """This runs its code, which may import more later on. So the folder must stay while the model is used."""
    recipe = _recipe_in(folder)
    steps = [ModelStep(**step) for step in recipe["steps"]]
    import_from(folder / CODE_FILE)
    inner = build_by_steps(recipe["family"], recipe["config"], steps)
    with blaming_own_code():
        load_weights(inner, load_file(folder / WEIGHTS_FILE))
    generation_config = GenerationConfig.from_pretrained(folder)
    return CustomModel(recipe["family"], recipe["config"], steps, inner, generation_config).eval()


def try_the_cache(model: Any) -> None:
    """Lets a spec's own model generate with a KV cache, if that gives its logits."""
    if isinstance(model, CustomModel):
        model.decodes_with_a_cache = is_right_with_a_cache(model)


def cache_argument_of(model: Any) -> str | None:
    """Its name differs among versions of transformers, and a spec's own model may have none."""
    arguments = signature(model.forward).parameters
    return next((name for name in arguments if name in ("cache", "past_key_values")), None)


@torch.no_grad()
def is_right_with_a_cache(model: CustomModel) -> bool:
    """It is not where a patch mixes positions outside attention, as a convolution does."""
    argument = cache_argument_of(model.inner)
    if not (model.has_a_stock_head and argument):
        return False
    length = min(CACHE_TRIAL_TOKENS, positions_of(model))
    ids = torch.randint(model.config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    ids = ids.to(model.device)
    wanted = model(ids).logits[0, -1]
    with_a_cache = {argument: DynamicCache()}
    try:
        for part in (ids[:, :-2], ids[:, -2:-1], ids[:, -1:]):
            logits = model.inner(part, **with_a_cache).logits[0, -1]
    except Exception:  # Code that was never meant for a cache fails in any way.
        return False
    return bool((logits - wanted).norm() <= 1e-4 * wanted.norm())


def _is_known(config: Any) -> bool:
    return config.model_type in FAMILIES and not any(getattr(config, name, None) for name in _CAPS)


def is_a_known_family(model: Any) -> bool:
    """If so, its logits are one linear layer on its last hidden states, and it takes any attention mask."""
    return not isinstance(model, CustomModel) and _is_known(model.config)


def autocast_for(model: Any) -> AbstractContextManager[Any]:
    """LoRA's frozen weights may be held in 16 bits, and then need autocast."""
    narrow_dtype = next((weight.dtype for weight in model.parameters() if weight.element_size() < 4), None)
    return torch.autocast(model.device.type, narrow_dtype) if narrow_dtype else nullcontext()


def positions_of(model: Any) -> int:
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", None) or USUAL_POSITIONS)
