"""How many weights a model has, by arithmetic alone."""

from itertools import chain
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from raytrain.spec.sections.model import Model


def linear_layers(model: "Model") -> dict[str, list[tuple[int, int, bool]]]:
    """Those of one block, by transformers' names: inputs, outputs, and whether there is a bias."""
    hidden = model.hidden
    ffn = model.ffn
    config = model.config
    queries = model.heads * model.head_dim
    keys = model.kv_heads * model.head_dim
    if model.kind.learns_positions:
        return {
            "c_attn": [(hidden, queries + 2 * keys, True)],
            "c_fc": [(hidden, ffn, True)],
            "c_proj": [(queries, hidden, True), (ffn, hidden, True)],
        }
    biased = bool(config.get("attention_bias", not model.kind.is_gated))
    if not model.kind.is_gated:
        return {
            "query_key_value": [(hidden, 3 * hidden, biased)],
            "dense": [(hidden, hidden, biased)],
            "dense_h_to_4h": [(hidden, ffn, True)],
            "dense_4h_to_h": [(ffn, hidden, True)],
        }
    biased_in = biased or model.kind.qkv_bias
    biased_ffn = bool(config.get("mlp_bias"))
    return {
        "q_proj": [(hidden, queries, biased_in)],
        "k_proj": [(hidden, keys, biased_in)],
        "v_proj": [(hidden, keys, biased_in)],
        "o_proj": [(queries, hidden, biased)],
        "gate_proj": [(hidden, ffn, biased_ffn)],
        "up_proj": [(hidden, ffn, biased_ffn)],
        "down_proj": [(ffn, hidden, biased_ffn)],
    }


def in_blocks(model: "Model") -> int:
    """With the last norm."""
    if not model.is_known:
        return 0
    layers = chain.from_iterable(linear_layers(model).values())
    norm = model.hidden * (1 if model.kind.is_gated else 2)
    block = sum((inputs + bias) * outputs for inputs, outputs, bias in layers) + model.kind.norms * norm
    normed_heads = {None: 0, "head": 2, "all": model.heads + model.kv_heads}[model.kind.qk_norm]
    return model.layers * (block + normed_heads * model.head_dim) + norm


def in_all(model: "Model", vocab: int, seq_len: int) -> int:
    positions = model.config.get("n_positions", seq_len) if model.kind.learns_positions else 0
    assert isinstance(positions, int)
    return in_blocks(model) + model.hidden * (vocab * (2 - model.tied) + positions)
