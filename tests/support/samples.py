"""Seeded text, and a spec small enough to train in seconds."""

import json
import random
import struct

import numpy as np

from raytrain.metrics import METRICS
from raytrain.spec import load_spec

_PARTS = (
    ("The miller", "A heron", "Our teacher", "The old clock", "Every sailor", "A café owner"),
    ("counts", "paints", "follows", "forgets", "repairs", "describes"),
    ("the river", "seven lanterns", "a quiet road", "the harvest", "two maps", "the north gate"),
    ("at dawn", "in winter", "once more", "with care", "by the sea", "for a year"),
)


def documents(count, seed=0):
    rng = random.Random(seed)

    def sentence():
        return " ".join(map(rng.choice, _PARTS)) + "."

    return [" ".join(sentence() for _ in range(rng.randint(1, 6))) for _ in range(count)]


def write_corpus(path, count=1500, seed=0):
    path.write_text("\n\n".join(documents(count, seed)) + "\n", encoding="utf-8")
    return path


def tiny_values(*sources):
    return {
        "name": "tiny",
        "model": {"layers": 1, "hidden": 32, "heads": 2, "ffn": 64},
        "data": {"sources": [s if isinstance(s, dict) else str(s) for s in sources], "tokenizer": "bytes"},
        "train": {
            "steps": 20,
            "seq_len": 32,
            "batch_size": 4,
            "precision": "fp32",
            "compile": False,
            "log_every": 1,
            "sample_tokens": 8,
        },
        "resources": {"gpu": 0, "cpus": 1},
    }


def tiny_spec(*sources, overrides=()):
    return load_spec(tiny_values(*sources), overrides).spec


def without_clock(records):
    varying = {name for name, metric in METRICS.items() if metric.origin not in ("trainer", "validation")}
    return [{name: value for name, value in record.items() if name not in varying} for record in records]


def chats(count, seed=0):
    """One or two questions each. An answer repeats its question's last words."""
    rng = random.Random(seed)

    def exchange():
        question = " ".join(map(rng.choice, _PARTS))
        return [
            {"role": "user", "content": f"{question}?"},
            {"role": "assistant", "content": f"Yes,{question[-9:]}."},
        ]

    return [{"messages": exchange() + (exchange() if rng.random() < 0.3 else [])} for _ in range(count)]


def write_records(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return path


def write_megatron(prefix, ids, dtype, code):
    lengths, width = [40, len(ids) - 40], np.dtype(dtype).itemsize
    header = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, 2, 3)
    prefix.with_suffix(".idx").write_bytes(header + struct.pack("<2i2q3q", *lengths, 0, 40 * width, 0, 1, 2))
    prefix.with_suffix(".bin").write_bytes(np.array(ids, dtype).tobytes())
    return prefix


def questions(count, seed=0):
    """The right choice goes on as the corpus does."""
    rng, records = random.Random(seed), []
    for _ in range(count):
        parts, gold = list(map(rng.choice, _PARTS)), rng.randrange(3)
        choices = [rng.choice(_PARTS[0]).upper(), "".join(rng.sample("zqxjk", 5))]
        choices.insert(gold, parts[2])
        records.append({"query": " ".join(parts[:2]), "choices": choices, "gold": gold})
    return records


def last_words(count, seed=0):
    split = (text.rpartition(" ") for text in documents(count, seed))
    return [{"context": context, "continuation": word} for context, _, word in split]


def minimal_pairs(count, seed=0):
    firsts = (text.partition(".")[0] for text in documents(count, seed))
    return [
        {"sentence_good": f"{text}.", "sentence_bad": f"{text.replace('s ', ' ', 1)}."} for text in firsts
    ]


def numbered(count, first=0):
    """Lines that differ from each other, and of which none is a part of another."""
    return [
        f"Note {number}: the café has {number * 7 % 101} chairs." for number in range(first, first + count)
    ]


def write_texts(path, texts):
    return write_records(path, [{"text": text} for text in texts])


def essays(count, words=120, seed=0):
    """Texts that share no long run of words."""
    rng = random.Random(seed)
    return [" ".join(f"w{rng.randrange(5000)}" for _ in range(words)) for _ in range(count)]


def preferences(count, seed=0):
    """In TRL's conversational form. The chosen answer is that of `chats`, and the rejected one says no."""
    records = []
    for chat in chats(count, seed):
        *prompt, chosen = chat["messages"]
        rejected = chosen | {"content": "No" + ", no" * (len(records) % 4) + "."}
        records.append({"prompt": prompt, "chosen": [chosen], "rejected": [rejected]})
    return records
