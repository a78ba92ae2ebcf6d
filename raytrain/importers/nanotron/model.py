"""nanotron's models, under `model.model_config`, and brrr's, directly under `model`."""

import re

from raytrain.importers.config import ANY, COUNT, FLAG, NO_EFFECT, NUMBER, SHARE, TEXT, Config
from raytrain.importers.draft import SpecDraft

_BUILDABLE = ("llama", "qwen2", "starcoder2", "gpt_bigcode", "gptbigcode")
_BIGCODE_KEYS = ("n_layer", "n_inner", "activation_function", "layer_norm_epsilon", "resid_pdrop")
_IRRELEVANT = {
    "fusion flags and kernels": """
        _attn_implementation _fused_* _use_qkv_packed use_cache pretraining_tp pad_key_length
        attention_softmax_in_fp32 scale_attention_softmax_in_fp32 log_attn_probs ring_attn_heads_k_stride""",
    "the tokenizer decides": "bos_token_id eos_token_id pad_token_id",
    "only the order of a head's features": "rope_interleaved interleaved_rotary",
    NO_EFFECT: "initializer_range z_loss_coefficient remote_code global_attn_layers",
}


def carry_model(draft: SpecDraft) -> None:
    config = draft.config
    at = "model.model_config" if config.has("model.model_config") else "model"
    _refuse_other_models(config, at)
    is_bigcode = any(config.has(f"{at}.{key}") for key in (*_BIGCODE_KEYS, "is_starcoder2_config"))
    draft.set("model.family", _bigcode_family(config, at) if is_bigcode else _gated_family(config, at))
    hub_name = config.get("model.hf_model_name", TEXT, None)
    draft.require(
        {
            "model.layers": config.first(f"{at}.num_hidden_layers", f"{at}.n_layer"),
            "model.hidden": config.first(f"{at}.hidden_size", f"{at}.n_embd"),
            "model.heads": config.first(f"{at}.num_attention_heads", f"{at}.n_head"),
            "train.steps": "tokens.train_steps",
        },
        f"hf_model_name only names {hub_name}: copy the shape from its config.json" if hub_name else "",
    )
    (_carry_bigcode if is_bigcode else _carry_gated)(draft, at)
    draft.set_padding("model.make_vocab_size_divisible_by", 1, "parallelism.tp")
    _carry_init(draft)
    draft.set_context("tokens.sequence_length", f"{at}.max_position_embeddings")
    draft.judge_window(f"{at}.sliding_window_size")
    config.lose_if_on(f"{at}.z_loss_enabled", "the loss has no such term", False)
    config.lose_if_on(f"{at}._use_doc_masking", "attention crosses the ends of documents", False)
    config.lose_if_on(f"{at}.flex_attention_mask", "attention sees the whole sequence")
    config.ignore_all({why: re.sub(r"\S+", rf"{at}.\g<0>", keys) for why, keys in _IRRELEVANT.items()})


def _refuse_other_models(config: Config, at: str) -> None:
    section = config.get(at, ANY, None) or {}
    if not isinstance(section, dict):
        raise config.fault(at, "expected keys and values")
    for key in ("moe_config", "moe_num_experts", "num_experts", "num_local_experts"):
        if config.is_on(f"{at}.{key}", 0, 1):
            raise config.refusal(f"{at}.{key}", "a mixture of experts (MoE)")
    for key in ("is_mamba_config", "ssm_cfg"):
        if config.is_on(f"{at}.{key}", False):
            raise config.refusal(f"{at}.{key}", "Mamba")
    for key in section:
        match = re.fullmatch(r"is_(\w+)_config", key)
        if match and config.take(f"{at}.{key}", FLAG, False, "model.family") and match[1] not in _BUILDABLE:
            raise config.refusal(f"{at}.{key}", f"the architecture {match[1]}")
    if config.is_on(f"{at}.no_rope_layer"):
        raise config.refusal(f"{at}.no_rope_layer", "layers without positions (NoPE)")


def _gated_family(config: Config, at: str) -> str:
    """nanotron puts the bias on queries, keys and values alone. llama's would be on the output too."""
    return "qwen2" if config.take(f"{at}.attention_bias", FLAG, False, "model.family") else "llama"


def _bigcode_family(config: Config, at: str) -> str:
    rotary = config.first(f"{at}.use_rotary_embeddings", f"{at}.is_starcoder2_config", f"{at}.rope_theta")
    if config.take(rotary, ANY, False, "model.family"):
        raise config.refusal(rotary, "StarCoder2 (rotary positions with shared keys and LayerNorm)")
    if not config.take(f"{at}.use_position_embeddings", FLAG, True, "model.family"):
        raise config.refusal(f"{at}.use_position_embeddings", "a model without positions")
    if config.is_on(f"{at}.grouped_query", False):
        raise config.refusal(f"{at}.grouped_query", "grouped-query attention in a StarCoder block")
    config.ignore_all({NO_EFFECT: f"{at}.num_kv_heads {at}.rope_theta"})
    return "gpt_bigcode"


def _carry_gated(draft: SpecDraft, at: str) -> None:
    config = draft.config
    draft.carry(f"{at}.num_key_value_heads", COUNT, draft.values["model.heads"], "model.kv_heads")
    draft.carry(f"{at}.intermediate_size", COUNT, 11008, "model.ffn")
    draft.carry(f"{at}.vocab_size", COUNT, 32000, "model.vocab")
    draft.carry(f"{at}.tie_word_embeddings", FLAG, False, "model.config.tie_word_embeddings")
    draft.carry(f"{at}.hidden_act", TEXT, "silu", "model.config.hidden_act")
    draft.carry(f"{at}.rms_norm_eps", NUMBER, 1e-6, "model.config.rms_norm_eps")
    draft.carry(f"{at}.rope_theta", NUMBER, None, "model.config.rope_theta")
    config.lose_if_on(f"{at}.rope_scaling", "positions are not scaled")
    config.lose_if_on(f"{at}.rope_seq_len_interpolation_factor", "positions are not scaled", 1)


def _carry_bigcode(draft: SpecDraft, at: str) -> None:
    config = draft.config
    is_multi_query = config.take(f"{at}.multi_query", FLAG, True, "model.kv_heads")
    draft.set("model.kv_heads", 1 if is_multi_query else draft.values["model.heads"])
    if not config.has(f"{at}.multi_query"):
        draft.warn("Multi-query attention is assumed, as StarCoder has it.", at="model.kv_heads")
    width_key = config.first(f"{at}.n_inner", f"{at}.intermediate_size")
    draft.carry(width_key, COUNT, 4 * draft.values["model.hidden"], "model.ffn")
    draft.carry(f"{at}.vocab_size", COUNT, None, "model.vocab")
    draft.carry(f"{at}.tie_word_embeddings", FLAG, True, "model.config.tie_word_embeddings")
    draft.carry(f"{at}.activation_function", TEXT, "gelu_pytorch_tanh", "model.config.activation_function")
    draft.carry(f"{at}.layer_norm_epsilon", NUMBER, 1e-5, "model.config.layer_norm_epsilon")
    draft.carry(f"{at}.scale_attn_weights", FLAG, None, "model.config.scale_attn_weights")
    names = ("embd_pdrop", "resid_pdrop", "attn_pdrop")
    draft.set_dropout({name: config.take(f"{at}.{name}", SHARE, 0.1, "model.dropout") for name in names})


def _carry_init(draft: SpecDraft) -> None:
    config = draft.config
    to = "model.output_init"
    config.lose_if_on("model.init_method.path", "nanotron's checkpoints are not read: the weights are new")
    config.lose_if_on("model.init_method.use_mup", "the standard parametrisation is used", False)
    std = draft.carry("model.init_method.std", NUMBER, None, "model.init")
    scaling = config.take("model.init_method.scaling_method", TEXT, "num_layers", to).lower()
    if scaling not in ("num_layers", "none"):
        config.lose("model.init_method.scaling_method", "the scaling is by the number of layers")
    draft.set(to, std if scaling == "none" else "scaled")
