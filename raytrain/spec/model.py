"""The `model` section."""

import difflib
from typing import Annotated, Literal, Self

from pydantic import Field, JsonValue, model_validator

from raytrain.spec.presets import PRESETS, Preset, nearest_preset
from raytrain.spec.values import AnyCase, Conflict, Count, Section, derived, describe

# The CLI checks a spec without importing transformers, so Llama's settings are listed here.
# A test holds the list against the installed LlamaConfig.
SHAPE_FIELDS = {
    "num_hidden_layers": "layers",
    "hidden_size": "hidden",
    "num_attention_heads": "heads",
    "num_key_value_heads": "kv_heads",
    "intermediate_size": "ffn",
    "vocab_size": "vocab",
}
CONFIG_FIELDS: dict[str, tuple[type, ...]] = {
    "attention_bias": (bool,),
    "attention_dropout": (float, int),
    "bos_token_id": (int, type(None)),
    "eos_token_id": (int, list, type(None)),
    "head_dim": (int,),
    "hidden_act": (str,),
    "initializer_range": (float,),
    "max_position_embeddings": (int,),
    "mlp_bias": (bool,),
    "pad_token_id": (int, type(None)),
    "pretraining_tp": (int,),
    "rms_norm_eps": (float,),
    "rope_parameters": (dict,),
    "rope_theta": (float, int),
    "tie_word_embeddings": (bool,),
    "use_cache": (bool,),
}
_TYPE_WORDS = {bool: "true or false", float: "a decimal number", int: "a whole number", str: "text"}


class Model(Section):
    preset: Annotated[Literal["nano", "micro", "mini", "small", "medium", "large"], AnyCase] | None = None
    """A named size. The keys below change parts of it. Without a preset or a shape: nano."""
    family: Annotated[Literal["llama"], AnyCase] = "llama"
    """The architecture, from transformers."""
    layers: Count = derived()
    """Transformer blocks."""
    hidden: Count = derived()
    """The width of the residual stream."""
    heads: Count = derived()
    """Attention heads. They must divide `hidden`."""
    kv_heads: Count = derived()
    """Key and value heads. They must divide `heads`. Default: `heads`."""
    ffn: Count = derived()
    """The width of the feed-forward layer. Without a preset: about 8/3 of `hidden`."""
    vocab: Count | None = None
    """Rows of the embedding: at least the tokenizer's size, which is the default."""
    config: dict[str, JsonValue] = Field(default_factory=dict)
    """Any other field of the family's transformers config."""

    @model_validator(mode="after")
    def _complete_shape(self) -> Self:
        if self.preset is None and "hidden" in self.model_fields_set:
            heads = max(4, self.hidden // 64) if self.hidden % 64 == 0 else 4
            self.default(heads=heads, ffn=64 * -(-self.hidden // 24))
        base = PRESETS[self.preset or "nano"]
        self.default(layers=base.layers, hidden=base.hidden, heads=base.heads, ffn=base.ffn)
        self.default(kv_heads=self.heads)
        self._check_config()
        self._check_heads()
        return self

    def _check_heads(self) -> None:
        if self.hidden % self.heads:
            raise Conflict(
                "heads", f"{self.heads} heads do not divide the width, model.hidden = {self.hidden}"
            )
        if self.heads % self.kv_heads:
            raise Conflict("kv_heads", f"{self.kv_heads} does not divide model.heads = {self.heads}")
        if self.head_dim % 2 or self.head_dim <= 0:
            raise Conflict(
                "heads", f"each head would be {self.head_dim} wide, and rotary embeddings need an even width"
            )

    def _check_config(self) -> None:
        for name, value in self.config.items():
            if name in SHAPE_FIELDS:
                raise Conflict(("config", name), f"set this as model.{SHAPE_FIELDS[name]}")
            if name not in CONFIG_FIELDS:
                near = difflib.get_close_matches(name, CONFIG_FIELDS, n=1)
                hint = f'. Did you mean "{near[0]}"?' if near else ""
                raise Conflict(("config", name), f"a {self.family} config has no such field{hint}")
            if type(value) not in CONFIG_FIELDS[name]:
                wanted = _TYPE_WORDS.get(CONFIG_FIELDS[name][0], "a mapping")
                raise Conflict(("config", name), f"expected {wanted}, not {describe(value)}")

    @property
    def head_dim(self) -> int:
        given = self.config.get("head_dim")
        return given if isinstance(given, int) else self.hidden // self.heads

    @property
    def tied(self) -> bool:
        return bool(self.config.get("tie_word_embeddings", True))

    @property
    def defaults(self) -> Preset:
        return PRESETS[self.preset] if self.preset else nearest_preset(self.layers, self.hidden)
