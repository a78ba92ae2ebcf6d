"""A source that began with an older preparation gets the batches that its release gave it, faults and all."""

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
# Sources that version 3 reads or holds out otherwise.
SOURCES |= {
    "lone-list.json": (json.dumps({"title": "A day", "paragraphs": TEXTS}), [], None),
    "answers.jsonl": (lines({"text": text, "answer": "Yes"} for text in TEXTS * 2), ["data.test=0.1"], None),
    "roles.jsonl": (
        lines(
            {
                "messages": [
                    {"role": "narrator", "content": "N"},
                    *(each | {"loss_weight": 0} for each in chat["messages"]),
                ]
            }
            for chat in chats(60)
        ),
        [],
        None,
    ),
    "numbers.jsonl": (
        "".join(f'{{"prompt": "{text[:30]}", "completion": 1.10}}\n' for text in TEXTS),
        [],
        None,
    ),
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


@pytest.mark.parametrize("name", [name for name, (_, _, known) in SOURCES.items() if known])
def test_the_first_preparation_is_unchanged(tmp_path, name):
    assert digest(tmp_path, name, preparation=1) == SOURCES[name][2]


# The digests under 0.2.0.
OF_VERSION_2 = {
    "long.txt": "2003552ca818",
    "ended.jsonl": "1214aec2452f",
    "nested.jsonl": "d19e3d1a1e4f",
    "quotes.tsv": "6d3f33a4f46a",
    "pairs.jsonl": "524162236928",
    "turns.jsonl": "f8ee2847e210",
    "lone-list.json": "d19e3d1a1e4f",
    "answers.jsonl": "89b58e73ecb7",
    "roles.jsonl": "e51723d13395",
    "numbers.jsonl": "e7a42d5f75fe",
}


@pytest.mark.parametrize("name", OF_VERSION_2)
def test_the_second_preparation_is_unchanged(tmp_path, name):
    assert digest(tmp_path, name, preparation=2) == OF_VERSION_2[name]
