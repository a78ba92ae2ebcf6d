"""A model and its tokenizer from a folder, to be scored or talked to."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import logging

from raytrain.errors import BadInput
from raytrain.spec.families import FAMILIES
from raytrain.training.fast.attention import CAUSAL
from raytrain.training.models.building import WEIGHTS_ONLY
from raytrain.training.models.custom_code import CustomModel, load_custom_model

USUAL_POSITIONS = 2048  # for a model that states none, as lm-eval assumes
_CAPS = ("attn_logit_softcapping", "final_logit_softcapping")


def load_tokenizer(folder: Path) -> Any:
    if not (folder / "tokenizer.json").exists():
        raise BadInput("this run has no tokenizer, so it knows no text")
    logging.set_verbosity_error()
    return AutoTokenizer.from_pretrained(folder, trust_remote_code=False)


def load_exported(folder: Path, *, with_its_code: bool = False) -> Any:
    """In fp32, so that its scores do not depend on the device."""
    logging.disable_progress_bar()
    if with_its_code:
        return load_custom_model(folder)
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


def _is_known(config: Any) -> bool:
    return config.model_type in FAMILIES and not any(getattr(config, name, None) for name in _CAPS)


def has_plain_head(model: Any) -> bool:
    """Whether its logits are one linear layer on its last hidden states, and it takes any attention mask."""
    return not isinstance(model, CustomModel) and _is_known(model.config)


def positions_of(model: Any) -> int:
    return int(getattr(model.config.get_text_config(), "max_position_embeddings", None) or USUAL_POSITIONS)
