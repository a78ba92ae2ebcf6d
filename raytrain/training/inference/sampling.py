"""Text from an exported model."""

from itertools import islice
from pathlib import Path

from transformers.utils import logging

from raytrain.errors import BadInput
from raytrain.training.inference.detokenizer import Detokenizer
from raytrain.training.inference.generation import next_ids, prompt_ids
from raytrain.training.models.exported import load_exported, load_tokenizer, try_the_cache
from raytrain.training.models.standalone import RECIPE_FILE


def sample(
    folder: Path, prompt: str, *, tokens: int, temperature: float, seed: int | None, chat: bool = False
) -> str:
    """What follows the prompt or, in a chat, answers it."""
    logging.disable_progress_bar()
    logging.set_verbosity_error()
    if not (folder / "tokenizer.json").exists():
        raise BadInput("this run has no tokenizer, so its ids cannot be turned into text")
    tokenizer = load_tokenizer(folder)
    model = load_exported(folder, with_its_code=(folder / RECIPE_FILE).exists())
    try_the_cache(model)
    if chat:
        if not tokenizer.chat_template:
            raise BadInput("this model has no chat template")
        question = [{"role": "user", "content": prompt}]
        text = str(tokenizer.apply_chat_template(question, add_generation_prompt=True, tokenize=False))
        ids = tokenizer.encode(text, add_special_tokens=False)
    else:
        ids = prompt_ids(tokenizer.backend_tokenizer, prompt)
    new_ids = islice(next_ids(model, ids, len(tokenizer), tokenizer.eos_token_id, temperature, seed), tokens)
    return Detokenizer(tokenizer.backend_tokenizer, ids).text_of(new_ids)
