"""Causal attention for which transformers builds no mask."""

from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

CAUSAL = "raytrain_causal"

AttentionInterface.register(CAUSAL, sdpa_attention_forward)
