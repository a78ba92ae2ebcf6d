"""A source that began with preparation 1 gets the batches that release 0.1.0 gave it, faults and all."""

import hashlib
import json

import pytest
from tokenizers import Tokenizer, normalizers, processors

from raytrain.data.tokenizers.store import bytes_tokenizer
from tests.support.local_cache import LocalCache
from tests.support.samples import chats, documents, tiny_spec

TEXTS = documents(60)
REWRITES = "{% for m in messages %}[{{ m.role }}]{{ m.content }}[end]{% endfor %}"
REWRITES += "{{ '[assistant]' if add_generation_prompt else eos_token }}"


def lines(records):
    return "\n".join(map(json.dumps, records))


def weighted(chat):
    return {"system": "S", "messages": [message | {"weight": 0} for message in chat["messages"]]}


# A file, more keys of the spec, and the digest of its batches and validation data under 0.1.0.
SOURCES = {
    "long.txt": (" ".join(documents(900)) + "7" * 70_000 + " end", [], "a44d3edaaa73"),
    "ended.jsonl": (lines({"text": f"{text}<|endoftext|>"} for text in TEXTS), [], "e544eb749b3b"),
    "nested.jsonl": (
        lines({"id": f"doc-{n:060}", "a": {"text": t}} for n, t in enumerate(TEXTS)),
        [],
        "5569a07e2d86",
    ),
    "quotes.tsv": (
        'id\ttext\n1\t"a\n2\tb"\n' + "".join(f"3\t{text}\n" for text in TEXTS),
        [],
        "bfbf8ced8fc7",
    ),
    "pairs.jsonl": (
        lines({"prompt": text[:9], "completion": text[9:40]} for text in TEXTS),
        [],
        "5b963cd681ac",
    ),
    "weights.jsonl": (lines(map(weighted, chats(60))), [], "5be74ccce6f6"),
    "turns.jsonl": (lines(chats(60)), [f"data.chat_template={REWRITES}"], "f8ee2847e210"),
}


def digest(folder, name, preparation):
    tokenizer = Tokenizer.from_str(bytes_tokenizer().definition)
    tokenizer.add_special_tokens(["<s>"])
    tokenizer.normalizer = normalizers.Prepend("_")
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 257)])
    tokenizer.save(str(folder / "t.json"))
    content, changes, _ = SOURCES[name]
    (folder / name).write_text(content)
    changes = [*changes, f"data.tokenizer={folder / 't.json'}", "train.seq_len=256", "data.validation=0.1"]
    spec = tiny_spec(folder / name, overrides=[*changes, "train.steps=150"])
    spec.data.sources[0].preparation = preparation
    return hashlib.sha256(json.dumps(LocalCache(folder).everything(spec)).encode()).hexdigest()[:12]


@pytest.mark.parametrize("name", SOURCES)
def test_the_first_preparation_is_unchanged(tmp_path, name):
    assert digest(tmp_path, name, preparation=1) == SOURCES[name][2]
