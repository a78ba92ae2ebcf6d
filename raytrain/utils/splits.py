"""The pattern that both the training of a tokenizer and its export to GGUF must know."""

# How a trained tokenizer splits a text. Unlike GPT-2's, it keeps combining marks with their letters.
# llama.cpp knows it as `qwen35`.
SPLIT_PATTERN = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?[\p{L}\p{M}]+|\p{N}"
    r"| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
