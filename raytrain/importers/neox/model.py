"""GPT-NeoX's block is a kit of parts. Only some of the combinations are a transformers family."""

import math
from collections.abc import Iterator
from typing import Any

from raytrain.importers.config import ANY, COUNT, FLAG, NUMBER, SHARE, TEXT, Config
from raytrain.importers.draft import SpecDraft

_REQUIRED = {
    "model.layers": "num_layers",
    "model.hidden": "hidden_size",
    "model.heads": "num_attention_heads",
    "train.steps": "train_iters",
}
_OTHER_BLOCKS = {"mamba": "Mamba", "rwkv": "RWKV", "gmlp": "gMLP", "amlp": "aMLP"}
_OTHER_POSITIONS = {
    "alibi": "ALiBi positions",
    "rpe": "T5's relative positions",
    "none": "a model without positions",
}
_PLAIN_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu", "mish": "mish"}
_GATES = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu", "glu": "sigmoid", "bilinear": "linear"}


def carry_model(draft: SpecDraft) -> None:
    config = draft.config
    _refuse_other_blocks(config)
    activation, is_gated = _activation(config)
    family = _family(config, is_gated)
    draft.set("model.family", family)
    by_epochs = config.has("train_epochs") and not config.has("train_iters")
    draft.require(_REQUIRED, "raytrain counts steps, not train_epochs" if by_epochs else "")
    heads = draft.values["model.heads"]
    kv_heads = config.take("num_kv_heads", COUNT, heads, "model.kv_heads")
    if family in ("llama", "gpt_bigcode"):
        draft.set("model.kv_heads", kv_heads)
    elif kv_heads != heads:
        raise config.refusal("num_kv_heads", f"grouped-query attention in a {family} block")
    draft.set("model.ffn", _ffn_width(config, draft.values["model.hidden"], is_gated))
    draft.carry("padded_vocab_size", COUNT, None, "model.vocab")
    draft.set_padding("make_vocab_size_divisible_by", 128, "model_parallel_size")
    _carry_init(draft)
    is_untied = config.take("no_weight_tying", FLAG, False, "model.config.tie_word_embeddings")
    draft.set("model.config.tie_word_embeddings", not is_untied)
    {"llama": _carry_llama, "gpt_neox": _carry_gpt_neox}.get(family, _carry_gpt2)(draft, activation)
    draft.set_context("seq_length", "max_position_embeddings")
    draft.judge_window("sliding_window_width")


def _refuse_other_blocks(config: Config) -> None:
    for kind in _words(config.take("attention_config", ANY, [], "model.family")):
        if kind not in ("global", "flash", "ring"):
            raise config.refusal("attention_config", _OTHER_BLOCKS.get(kind, f"sparse attention ({kind})"))
    for key in ("moe_num_experts", "num_experts"):
        if config.is_on(key, 0, 1):
            raise config.refusal(key, "a mixture of experts (MoE)")
    if config.is_on("use_qk_layernorm", False):
        raise config.refusal("use_qk_layernorm", "GPT-NeoX's norm on queries and keys")
    if config.is_on("num_unique_layers", config.get("num_layers", COUNT, None)):
        raise config.refusal("num_unique_layers", "layers that share weights")
    if config.is_on("sparsity", "none"):
        raise config.refusal("sparsity", "sparse attention")


def _words(value: Any) -> Iterator[str]:
    if isinstance(value, list | dict):
        for item in value:
            yield from _words(item)
    elif isinstance(value, str) and value != "all" and not value.isdecimal():  # those are repeat counts
        yield value.lower()


def _activation(config: Config) -> tuple[str, bool]:
    """By transformers' name, and whether it gates."""
    name = config.take("activation", TEXT, "gelu", "model.family, model.config").lower()
    kind = config.take("mlp_type", TEXT, "regular", "model.family")
    if kind not in ("regular", "llama"):
        raise config.refusal("mlp_type", f"the feed-forward layer {kind}")
    if name not in _GATES | _PLAIN_ACTIVATIONS:
        raise config.refusal("activation", f"the activation {name}")
    return (_GATES | _PLAIN_ACTIVATIONS)[name], name in _GATES or kind == "llama"


def _family(config: Config, is_gated: bool) -> str:
    positions = config.take("pos_emb", TEXT, "learned", "model.family").lower()
    norm = config.take("norm", TEXT, "layernorm", "model.family").lower().removeprefix("te_")
    is_parallel = config.take("gpt_j_residual", FLAG, False, "model.family, model.config")
    if positions not in ("rotary", "learned"):
        raise config.refusal("pos_emb", _OTHER_POSITIONS.get(positions, f"{positions} positions"))
    if norm != ("rmsnorm" if is_gated else "layernorm"):
        layer = "a gated" if is_gated else "an ungated"
        raise config.refusal(config.first("norm", "activation"), f"{norm} with {layer} feed-forward layer")
    if is_parallel and (is_gated or positions == "learned"):
        part = "rmsnorm" if is_gated else "learned positions"
        raise config.refusal("gpt_j_residual", f"a parallel residual with {part}")
    if not is_gated:
        is_multi_query = config.get("num_kv_heads", COUNT, None) == 1
        return "gpt_neox" if positions == "rotary" else "gpt_bigcode" if is_multi_query else "gpt2"
    if positions == "learned":
        raise config.refusal("pos_emb", "learned positions in a Llama block")
    if config.take("rotary_pct", NUMBER, 1.0, "model.family") != 1:
        raise config.refusal("rotary_pct", "partial rotary positions in a Llama block")
    return "llama"


def _ffn_width(config: Config, hidden: int, is_gated: bool) -> int:
    given = config.take("intermediate_size", COUNT, None, "model.ffn")
    factor = config.take("expansion_factor", NUMBER, 4, "model.ffn")
    is_old_llama = config.get("mlp_type", TEXT, "") == "llama"
    multiple = config.take("mlp_multiple_of", COUNT, 256 if is_old_llama else 1, "model.ffn")
    width = given or int(factor * hidden)
    if is_old_llama:
        if given:
            return given
        width = 2 * width // 3
    elif is_gated:
        width //= 3  # GPT-NeoX takes two thirds, and the gate has half of that
    return width + -width % multiple


def _carry_init(draft: SpecDraft) -> None:
    config = draft.config
    std = config.take("init_method_std", NUMBER, 0.02, "model.init, model.output_init")
    layers = draft.values["model.layers"]
    known: dict[str, float | str] = {
        "normal": std,
        "scaled_normal": std / math.sqrt(2 * layers),
        "single_residual_scaled_normal": std / math.sqrt(layers),
        "small_init": "small_init",
        "wang_init": "wang_init",
    }
    for key, default, to in (
        ("init_method", "normal", "model.init"),
        ("output_layer_init_method", "scaled_normal", "model.output_init"),
    ):
        name = config.take(key, TEXT, default, to)
        if name not in known:
            config.lose(key, f"{default} is used instead")
            name = default
        follows_init = name == "scaled_normal" and draft.values.get("model.init") == std
        draft.set(to, "scaled" if follows_init else known[name])


def _dropouts(config: Config) -> tuple[float, float]:
    hidden = config.take("hidden_dropout", SHARE, 0.0, "model.dropout")
    return hidden, config.take("attention_dropout", SHARE, 0.0, "model.dropout")


def _carry_llama(draft: SpecDraft, activation: str) -> None:
    config = draft.config
    draft.set("model.config.hidden_act", activation)
    draft.carry("rms_norm_epsilon", NUMBER, 1e-8, "model.config.rms_norm_eps")
    draft.carry("rotary_emb_base", NUMBER, None, "model.config.rope_theta")
    draft.carry("use_bias_in_attn_linear", FLAG, True, "model.config.attention_bias")
    has_bias = config.get("mlp_type", TEXT, "") != "llama"
    draft.carry("use_bias_in_mlp", FLAG, has_bias, "model.config.mlp_bias")
    config.ignore("use_bias_in_norms", "belongs to a part that this model lacks")
    hidden, attention = _dropouts(config)
    draft.set_dropout({"attention_dropout": attention})
    if hidden:
        config.lose("hidden_dropout", "llama has dropout in its attention only")


def _carry_gpt_neox(draft: SpecDraft, activation: str) -> None:
    config = draft.config
    draft.set("model.config.hidden_act", activation)
    draft.carry("layernorm_epsilon", NUMBER, 1e-5, "model.config.layer_norm_eps")
    if draft.carry("rotary_pct", NUMBER, 1.0, "model.config.rotary_pct") > 1:
        raise config.fault("rotary_pct", "expected a share, from 0 to 1")
    draft.carry("rotary_emb_base", NUMBER, None, "model.config.rotary_emb_base")
    draft.carry("use_bias_in_attn_linear", FLAG, None, "model.config.attention_bias")
    if draft.carry("gpt_j_residual", FLAG, False, "model.config.use_parallel_residual"):
        config.lose_if_on("gpt_j_tied", "attention and the feed-forward layer each get their own norm", False)
    hidden, attention = _dropouts(config)
    draft.set_dropout({"hidden_dropout": hidden, "attention_dropout": attention})
    _keep_biases(config, "use_bias_in_norms", "use_bias_in_mlp")


def _carry_gpt2(draft: SpecDraft, activation: str) -> None:
    draft.set("model.config.activation_function", activation)
    draft.carry("layernorm_epsilon", NUMBER, 1e-5, "model.config.layer_norm_epsilon")
    hidden, attention = _dropouts(draft.config)
    draft.set_dropout({"embd_pdrop": hidden, "resid_pdrop": hidden, "attn_pdrop": attention})
    _keep_biases(draft.config, "use_bias_in_norms", "use_bias_in_mlp", "use_bias_in_attn_linear")


def _keep_biases(config: Config, *keys: str) -> None:
    for key in keys:
        if not config.take(key, FLAG, True, "model.family"):
            config.lose(key, "this family always has these biases")
