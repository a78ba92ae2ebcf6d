"""Text from an exported model."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache
from transformers.utils import logging

from raytrain.errors import BadInput


def sample(folder: Path, prompt: str, *, tokens: int, temperature: float, seed: int | None) -> str:
    """What follows the prompt. A temperature of 0 always takes the likeliest token."""
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    if not (folder / "tokenizer.json").exists():
        raise BadInput("this run has no tokenizer, so its ids cannot be turned into text")
    tokenizer = AutoTokenizer.from_pretrained(folder)
    model: Any = AutoModelForCausalLM.from_pretrained(folder)
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if seed is None else seed)
    ids = tokenizer.encode(prompt, add_special_tokens=False) or [tokenizer.eos_token_id]
    first_new, context, cache = len(ids), model.config.max_position_embeddings, None
    with torch.inference_mode():
        for _ in range(tokens):
            # Small models know only the positions that they trained on, so the window slides.
            unseen = ids[-1:]
            if cache is None or cache.get_seq_length() >= context:
                unseen, cache = ids[-context if cache is None else -(context + 1) // 2 :], DynamicCache()
            # By position, because the name of the cache's argument differs among versions of transformers.
            logits = model(torch.tensor([unseen]), None, None, cache).logits[0, -1, : len(tokenizer)]
            if len(ids) == first_new:
                logits[tokenizer.eos_token_id] = -torch.inf
            ids.append(_choose(logits, temperature, generator))
            if ids[-1] == tokenizer.eos_token_id:
                break
    # Decoded with the prompt, because some tokenizers drop a space at the start of a text.
    before, after = (str(tokenizer.decode(part, skip_special_tokens=True)) for part in (ids[:first_new], ids))
    return after[len(before) :]


def _choose(logits: torch.Tensor, temperature: float, generator: torch.Generator) -> int:
    if temperature < 1e-4:
        return int(logits.argmax())
    likeliest, ids = logits.topk(min(50, len(logits)))
    return int(ids[torch.multinomial((likeliest / temperature).softmax(-1), 1, generator=generator)])
