"""Model folders, and their scores with no service."""

import os

import huggingface_hub
import pytest
import torch
from tokenizers import Tokenizer
from transformers import AutoConfig, AutoModelForCausalLM

from raytrain.data.tokenizers.store import train_bpe
from raytrain.evaluation.reading import read_task
from raytrain.spec.loading import parse_evaluation
from raytrain.training.inference.scorer import Scorer
from raytrain.training.models.exported import load_exported
from raytrain.types.scores import PinnedTask
from tests.support.samples import documents

DISTILGPT2, SMOLLM2 = "distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def needs_model(name):
    is_cached = isinstance(huggingface_hub.try_to_load_from_cache(name, "model.safetensors"), str)
    return pytest.mark.skipif(
        not (is_cached or os.environ.get("CI")), reason=f"{name} is not in the Hub's cache"
    )


def write_model(folder, family="llama", tokenizer=None, **changes):
    """Its weights are large and random, so that every position and head matters."""
    tokenizer = tokenizer or train_bpe(documents(200), 400)
    shape = {
        "num_hidden_layers": 2,
        "hidden_size": 64,
        "num_attention_heads": 4,
        "max_position_embeddings": 48,
    }
    shape |= (
        {"num_key_value_heads": 2, "intermediate_size": 80, "head_dim": 16} if "gpt" not in family else {}
    )
    ids = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_id)
    config = AutoConfig.for_model(family, vocab_size=tokenizer.size + 3, **shape | ids | changes)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config)
    for name, weight in model.named_parameters():
        torch.nn.init.normal_(weight, 1.0 if "norm.weight" in name else 0.0, 0.2)
    decoder = Tokenizer.from_str(tokenizer.definition)  # llama.cpp's server refuses to send half a character
    unsaid = [n for n in range(config.vocab_size) if n >= tokenizer.size or not decoder.decode([n]).isascii()]
    model.get_output_embeddings().weight.data[unsaid] = 0
    model.save_pretrained(folder)
    for name, text in tokenizer.files.items():
        (folder / name).write_text(text)
    return folder


def settings_for(task, **more):
    return parse_evaluation({"models": [{"name": "a/b"}], "tasks": [task], **more})


def tasks_in(path, keys=(), **more):
    settings = settings_for({"path": str(path), **dict(keys)}, **more)
    return read_task(settings.tasks[0], settings)


def task_in(path, keys=(), **more):
    (read,) = tasks_in(path, keys, **more).values()
    return read.task


def measured(folder, task, model=None):
    return Scorer(folder, lambda: None).score(
        model or load_exported(folder), PinnedTask("t", "t", "d", 0), task
    )
