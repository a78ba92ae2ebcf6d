"""The architectures, and the fields of their transformers configs.

The CLI checks a spec without importing transformers, so the fields are listed here. A test holds the
lists against the installed configs.
"""

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

Fields = dict[str, tuple[type, ...]]

_FLAG = (bool,)
_WHOLE = (int,)
_DECIMAL = (float,)
_NUMBER = (float, int)
_COMMON: Fields = {
    "bos_token_id": (int, type(None)),
    "eos_token_id": (int, list, type(None)),
    "pad_token_id": (int, type(None)),
    "initializer_range": _DECIMAL,
    "tie_word_embeddings": _FLAG,
    "use_cache": _FLAG,
}
_ROTARY: Fields = _COMMON | {
    "attention_dropout": _NUMBER,
    "hidden_act": (str,),
    "max_position_embeddings": _WHOLE,
    "rope_parameters": (dict,),
    "rope_scaling": (dict,),
}
_GATED: Fields = _ROTARY | {"head_dim": _WHOLE, "rms_norm_eps": _DECIMAL, "rope_theta": _NUMBER}
_WINDOW: Fields = {"sliding_window": (int, type(None))}
_LEARNED: Fields = _COMMON | {
    "activation_function": (str,),
    "attn_pdrop": _NUMBER,
    "embd_pdrop": _NUMBER,
    "resid_pdrop": _NUMBER,
    "layer_norm_epsilon": _DECIMAL,
    "n_positions": _WHOLE,
    "scale_attn_weights": _FLAG,
}
_NEOX_SHAPE = {
    "layers": "num_hidden_layers",
    "hidden": "hidden_size",
    "heads": "num_attention_heads",
    "ffn": "intermediate_size",
    "vocab": "vocab_size",
}
_GATED_SHAPE = _NEOX_SHAPE | {"kv_heads": "num_key_value_heads"}
_GPT2_SHAPE = {
    "layers": "n_layer",
    "hidden": "n_embd",
    "heads": "n_head",
    "ffn": "n_inner",
    "vocab": "vocab_size",
}


@dataclass(frozen=True)
class Family:
    shape: dict[str, str]  # the config's name for each key of a shape
    fields: Fields  # the others that a spec may set
    assumed: dict[str, Any] = field(default_factory=dict)  # by transformers, where it matters to a count
    tied: bool = True  # its output layer is its embedding, unless the spec says otherwise
    qkv_bias: bool = False  # whatever `attention_bias` says
    qk_norm: Literal["head", "all"] | None = None  # what a norm of the queries and keys spans
    norms: int = 2  # in a block
    unset: tuple[str, ...] = ()  # in a new model: transformers' defaults are those of one published model
    multi_query: bool = False  # all heads share one key and value, by default
    transposed: bool = False  # its linear layers keep their weights transposed
    gguf: str | None = None  # llama.cpp's name for its architecture, if it can be exported for that
    forced_tokenizer: str | None = None  # the class that `AutoTokenizer` takes, whichever one a config names

    @property
    def is_gated(self) -> bool:
        """Llama's block: three feed-forward matrices, and norms without a bias."""
        return "rms_norm_eps" in self.fields

    @property
    def learns_positions(self) -> bool:
        return "n_positions" in self.fields

    @property
    def context_field(self) -> str:
        return "n_positions" if self.learns_positions else "max_position_embeddings"

    @property
    def dropout_fields(self) -> list[str]:
        return [name for name in self.fields if name.endswith(("dropout", "pdrop"))]


_GPT2_ASSUMED = {"tie_word_embeddings": True, "n_positions": 1024} | {
    name: 0.1 for name in _LEARNED if name.endswith("pdrop")
}
FAMILIES: dict[str, Family] = {
    "llama": Family(
        _GATED_SHAPE,
        _GATED | {"attention_bias": _FLAG, "mlp_bias": _FLAG, "pretraining_tp": _WHOLE},
        gguf="llama",
    ),
    "gpt_neox": Family(
        _NEOX_SHAPE,
        _ROTARY
        | {"attention_bias": _FLAG, "hidden_dropout": _NUMBER, "layer_norm_eps": _DECIMAL}
        | {"rotary_emb_base": _NUMBER, "rotary_pct": _NUMBER, "use_parallel_residual": _FLAG},
        tied=False,
    ),
    "gpt2": Family(
        _GPT2_SHAPE, _LEARNED | {"scale_attn_by_inverse_layer_idx": _FLAG}, _GPT2_ASSUMED, transposed=True
    ),
    "gpt_bigcode": Family(
        _GPT2_SHAPE,
        _LEARNED | {"attention_softmax_in_fp32": _FLAG, "scale_attention_softmax_in_fp32": _FLAG},
        _GPT2_ASSUMED,
        multi_query=True,
    ),
    "qwen2": Family(_GATED_SHAPE, _GATED, qkv_bias=True, gguf="qwen2", forced_tokenizer="Qwen2Tokenizer"),
    "qwen3": Family(
        _GATED_SHAPE, _GATED | {"attention_bias": _FLAG}, {"head_dim": 128}, qk_norm="head", gguf="qwen3"
    ),
    "mistral": Family(
        _GATED_SHAPE, _GATED | _WINDOW, {"sliding_window": 4096}, unset=("sliding_window",), gguf="llama"
    ),
    "gemma3_text": Family(
        _GATED_SHAPE,
        {name: kinds for name, kinds in _GATED.items() if name != "hidden_act"}
        | _WINDOW
        | {"attention_bias": _FLAG, "hidden_activation": (str,), "query_pre_attn_scalar": _WHOLE}
        | {"layer_types": (list,), "sliding_window_pattern": _WHOLE, "rope_local_base_freq": _NUMBER},
        {"head_dim": 256, "query_pre_attn_scalar": 256, "tie_word_embeddings": True},
        qk_norm="head",
        norms=4,
        unset=("pad_token_id",),
    ),
    "olmo2": Family(_GATED_SHAPE, _GATED | {"attention_bias": _FLAG}, qk_norm="all", unset=("pad_token_id",)),
    "smollm3": Family(
        _GATED_SHAPE,
        _GATED
        | {"attention_bias": _FLAG, "mlp_bias": _FLAG}
        | {"no_rope_layers": (list,), "no_rope_layer_interval": _WHOLE},
        {"tie_word_embeddings": True},
        unset=("pad_token_id",),
    ),
}

if TYPE_CHECKING:
    FamilyName = str
else:
    FamilyName = Literal[tuple(FAMILIES)]
