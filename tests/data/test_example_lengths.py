"""A fine-tune's default sequence length."""

import json

import pytest

from raytrain.control.models.forks import Parent, resolve_fork
from raytrain.data.tokenizers.store import bytes_tokenizer
from raytrain.spec import load_spec, parse_spec
from tests.support.samples import numbered, write_records, write_texts

SHAPE = {"vocab_size": 257, "hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
LLAMA = {"model_type": "llama", "intermediate_size": 64, "max_position_embeddings": 4096, **SHAPE}
GPT2 = {"model_type": "gpt2", "vocab_size": 257, "n_embd": 32, "n_layer": 1, "n_head": 2}


@pytest.fixture
def tuning(tmp_path):
    def spec_of(longest, config=LLAMA, *overrides):
        base = tmp_path / "base"
        base.mkdir(exist_ok=True)
        (base / "config.json").write_text(json.dumps(config))
        (base / "model.safetensors").write_bytes(b"never loaded")
        (base / "tokenizer.json").write_text(bytes_tokenizer().definition)
        pairs = [{"prompt": text, "completion": " Yes."} for text in numbered(300)]
        pairs.append({"prompt": "Q", "completion": "a" * (longest - 2)})  # The end token is its last.
        data = {
            "sources": [str(write_records(tmp_path / "pairs.jsonl", pairs))],
            "tokenizer": "bytes",
            "validation": 0,
        }
        values = {"model": {"from": str(base)}, "data": data, "train": {"steps": 2}}
        # A client sends it as JSON, with its defaults filled in.
        return parse_spec(load_spec(values, overrides).spec.to_json())

    return spec_of


@pytest.mark.parametrize(
    ("longest", "config", "overrides", "expected", "cut"),
    [
        (512, LLAMA, [], (512, 16), 0),
        (513, LLAMA, [], (1024, 8), 0),
        (3000, LLAMA, ["train.batch_size=5"], (4096, 5), 0),
        (5000, LLAMA, [], (4096, 2), 1),
        (900, LLAMA, ["train.seq_len=512"], (512, 16), 1),
        (900, GPT2 | {"n_positions": 1000}, [], (1000, 8), 0),
        (100, GPT2 | {"n_positions": 128}, [], (128, 16), 0),
    ],
)
def test_it_holds_the_longest_example_as_far_as_the_model_allows(
    cache, tuning, longest, config, overrides, expected, cut
):
    pinned = cache.build(tuning(longest, config, *overrides))
    train = pinned.spec.to_json()["train"]
    assert (train["seq_len"], train["batch_size"]) == expected
    assert sum(shard.cut_examples for shard in cache.layout(pinned.plan.sources[0].key).shards) == cut


def test_a_budget_in_tokens_is_kept(cache, tuning):
    stages = "data.stages=[{tokens: 40960, weights: {pairs.jsonl: 1}}]"
    spec = cache.pin(
        tuning(2000, LLAMA, "train.tokens=409600", "train.batch_size=2", "schedule.warmup=0.1", stages)
    ).spec
    assert (spec.train.seq_len, spec.train.steps, spec.schedule.warmup, spec.data.stages[0].step) == (
        2048,
        100,
        10,
        10,
    )


def test_text_keeps_the_usual_length(cache, tuning, tmp_path):
    texts = write_texts(tmp_path / "a.jsonl", ["long " * 999])
    assert cache.pin(tuning(9, LLAMA, f"data.sources=[{texts}]")).spec.train.seq_len == 512


def test_a_fork_takes_its_parents_length(cache, tuning):
    submitted = tuning(2000)
    pinned = cache.pin(submitted)
    fork = resolve_fork(
        tuning(2000, LLAMA, "train.steps=9"), Parent("run", 2, pinned.spec, submitted, pinned.plan)
    )
    assert (fork.train.seq_len, fork.train.batch_size, fork.is_length_open) == (2048, 4, False)
