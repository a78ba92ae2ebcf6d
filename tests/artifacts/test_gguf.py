"""GGUF files, as the real llama.cpp reads them."""

import json
import shutil
from pathlib import Path

import gguf
import huggingface_hub
import pytest
from safetensors.numpy import load_file
from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoModelForCausalLM, AutoTokenizer

from raytrain.artifacts.gguf_file import write_gguf
from raytrain.artifacts.gguf_tokenizer import _SPLITS
from raytrain.control.models.gguf_conversion import convert
from raytrain.data.tokenizers.store import _from_backend, bytes_tokenizer, load_pretrained
from raytrain.errors import BadInput
from tests.support.llama_cpp import TEXTS, assert_the_same, llama_server
from tests.support.models import SMOLLM2, needs_model, write_model
from tests.support.samples import documents
from tests.support.tools import needs

LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 24, "rope_theta": 500.0}
SAMPLE = [*documents(100), *TEXTS * 20]


def split_like(name):
    (pattern, _), whole_words = next(key for key, known in _SPLITS.items() if known == name)
    tokenizer = Tokenizer(models.BPE(ignore_merges=whole_words))
    steps = [
        pre_tokenizers.Split(Regex(pattern), "isolated"),
        pre_tokenizers.ByteLevel(False, use_regex=False),
    ]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator(
        SAMPLE, trainers.BpeTrainer(vocab_size=500, initial_alphabet=alphabet, show_progress=False)
    )
    return _from_backend(tokenizer)


def sentencepiece():
    """As that of Llama 2, Mistral and TinyLlama."""
    learner = Tokenizer(models.BPE())
    learner.pre_tokenizer = pre_tokenizers.Metaspace()
    specials = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256))]
    learner.train_from_iterator(
        documents(100), trainers.BpeTrainer(vocab_size=450, special_tokens=specials, show_progress=False)
    )
    learnt = json.loads(learner.to_str())["model"]
    tokenizer = Tokenizer(
        models.BPE(learnt["vocab"], list(map(tuple, learnt["merges"])), unk_token="<unk>", byte_fallback=True)
    )
    tokenizer.add_special_tokens(specials[:3])
    tokenizer.decoder = decoders.Sequence([decoders.Replace("▁", " "), decoders.ByteFallback()])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return _from_backend(tokenizer)


@needs("llama-server")
@pytest.mark.long
@pytest.mark.parametrize(
    ("family", "tokenizer", "changes"),
    [
        ("llama", bytes_tokenizer, {"attention_bias": True, "mlp_bias": True, "head_dim": 32}),
        ("llama", lambda: split_like("llama-bpe"), {"rope_parameters": LLAMA3, "tie_word_embeddings": True}),
        ("mistral", sentencepiece, {"sliding_window": None}),
        ("qwen2", lambda: split_like("qwen2"), {}),
        (
            "qwen3",
            lambda: None,
            {"head_dim": 32, "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}},
        ),
    ],
)
def test_each_family_and_kind_of_tokenizer(tmp_path, family, tokenizer, changes):
    folder = write_model(tmp_path / "model", family, tokenizer(), **changes)
    write_gguf(folder, file := tmp_path / "model.gguf", "f16", "test")
    with llama_server(file) as ask:
        assert_the_same(ask, folder, "The miller counts the", 6)


def transformers_llama(*added):
    """As transformers 5's LlamaTokenizer, which puts a space at the start of a text alone."""
    tokenizer = Tokenizer.from_str(sentencepiece().definition)
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.add_tokens(list(added))
    return _from_backend(tokenizer)


@needs("llama-server")
@pytest.mark.long
@pytest.mark.parametrize("start", ["{{ bos_token }}", ""])
def test_each_turn_of_a_chat_has_its_ids_whatever_the_run_is_called(tmp_path, start):
    template = start + "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}The"
    folder = write_model(tmp_path / "model", "llama", transformers_llama().with_chat_template(template))
    convert(folder, file := tmp_path / "model.gguf", "f16", "delphi-3")
    chat = [{"role": role, "content": "The miller counts."} for role in ("user", "assistant", "user")]
    with llama_server(file) as ask:
        prompt = ask("/apply-template", messages=chat)["prompt"]
        ids = ask("/tokenize", content=prompt, add_special=True)["tokens"]
    trained_on = AutoTokenizer.from_pretrained(folder).apply_chat_template(chat, add_generation_prompt=True)
    assert ids == trained_on["input_ids"]


def test_a_base_model_whose_ids_llama_cpp_cannot_give_is_refused(tmp_path):
    folder = write_model(tmp_path / "model", "llama", transformers_llama("<word>"))
    with pytest.raises(BadInput, match="other ids"):
        write_gguf(folder, tmp_path / "model.gguf", "f16", "test")


@needs("llama-server")
@needs_model(SMOLLM2)
@pytest.mark.long
def test_a_real_chat_model_answers_the_same_and_stops(tmp_path):
    source = Path(huggingface_hub.try_to_load_from_cache(SMOLLM2, "model.safetensors")).parent
    shutil.copytree(source, folder := tmp_path / "model")
    for name, text in load_pretrained(str(folder)).files.items():
        (folder / name).write_text(text)
    AutoModelForCausalLM.from_pretrained(source, dtype="float32").save_pretrained(folder)
    convert(folder, file := tmp_path / "model.gguf", "f16", "test")
    with llama_server(file) as ask:
        answer = assert_the_same(
            ask, folder, [{"role": "user", "content": "What is the capital of France?"}], 20
        )
    assert (answer["content"], answer["stop_type"]) == ("The capital of France is Paris.", "eos")


def test_q8_0_keeps_the_values_and_leaves_rows_that_it_cannot_take_in_f16(tmp_path):
    write_gguf(folder := write_model(tmp_path / "model"), file := tmp_path / "model.gguf", "q8_0", "test")
    up = next(each for each in gguf.GGUFReader(file).tensors if each.name == "blk.0.ffn_up.weight")
    exact = load_file(folder / "model.safetensors")["model.layers.0.mlp.up_proj.weight"]
    assert gguf.dequantize(up.data, up.tensor_type) == pytest.approx(exact, abs=0.004)
    kinds = {each.name: each.tensor_type.name for each in gguf.GGUFReader(file).tensors}
    assert [kinds[f"blk.0.{name}.weight"] for name in ("attn_norm", "ffn_up", "ffn_down")] == [
        "F32",
        "Q8_0",
        "F16",
    ]


@pytest.mark.parametrize(
    ("family", "changes", "cause"),
    [
        ("gpt_neox", {}, "the family gpt_neox"),
        ("llama", {"hidden_act": "gelu"}, "the activation gelu"),
        ("mistral", {"sliding_window": 8}, "a sliding window"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "dynamic"),
        ("llama", {}, "changes a text by Lowercase"),
    ],
)
def test_what_cannot_be_written_is_refused_by_name(tmp_path, family, changes, cause):
    path = write_model(tmp_path / "model", family, **changes) / "tokenizer.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"normalizer": {"type": "Lowercase"}}))
    with pytest.raises(BadInput, match=cause):
        write_gguf(path.parent, tmp_path / "model.gguf", "f16", "test")
