"""Chosen and rejected answers: from records in each form to marked pairs."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain.data.preview import preview
from raytrain.errors import DataError
from raytrain.evaluation.reading import item_texts
from raytrain.types.token_flags import ID_BITS, STARTS_EXAMPLE
from tests.support.local_cache import LocalCache
from tests.support.samples import preferences, tiny_spec, write_records

TURNS = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ eos_token }}{% endfor %}"
TURNS += "{{ '[assistant]' if add_generation_prompt }}"
ASKED = "[user]Sky?$[assistant]"
PAIR = (f"{ASKED}⟦Blue$⟧", f"{ASKED}⟦Green$⟧")


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


@pytest.fixture
def spec_for(tmp_path):
    """Its base is only a config and a tokenizer, since no weight is read."""
    base = tmp_path / "base"
    base.mkdir()
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = {"model_type": "llama", "vocab_size": 257, "max_position_embeddings": 2048, **shape}
    (base / "config.json").write_text(json.dumps(config))
    (base / "model.safetensors").write_text("unread")

    def spec(source, *changes):
        if isinstance(source, list):
            source = write_records(tmp_path / "pairs.jsonl", source)
        usual = [f"model={{from: {base}}}", "dpo={}", "train.seq_len=400", "data.validation=0"]
        return tiny_spec(source, overrides=[*usual, f"data.chat_template={TURNS}", *changes])

    return spec


def pairs_in(spec):
    found = preview(spec, item_texts, 100)
    warnings = [each for each in found.warnings if each.startswith("pairs.") and "repeated" not in each]
    sides = [(each.marked, each.rejected.marked) for each in found.sources[0].documents]
    return [tuple(side.replace("<|endoftext|>", "$") for side in pair) for pair in sides], warnings


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Sky?", "chosen": "Blue", "rejected": "Green"},
        {"Prompt": "Sky?", "Chosen": "Blue", "Rejected": "Green", "id": "7", "score_chosen": 9.0},
        {"question": "Sky?", "system": "", "chosen": "Blue", "rejected": "Green"},
        {"instruction": "Sky?", "input": "", "chosen": "Blue", "rejected": "Green"},
        {"prompt": [user("Sky?")], "chosen": [assistant("Blue")], "rejected": [assistant("Green")]},
        {"chosen": [user("Sky?"), assistant("Blue")], "rejected": [user("Sky?"), assistant("Green")]},
        {
            "prompt": "Sky?",
            "chosen": [user("Sky?"), assistant("Blue")],
            "rejected": [user("Sky?"), assistant("Green")],
        },
        {
            "conversations": [{"from": "human", "value": "Sky?"}],
            "chosen": {"from": "gpt", "value": "Blue"},
            "rejected": {"from": "gpt", "value": "Green"},
        },
    ],
)
def test_each_form_gives_the_same_pair(spec_for, record):
    pairs, warnings = pairs_in(spec_for([record]))
    assert pairs == [PAIR]
    assert not warnings


def test_a_table_gives_the_pairs_of_json_lines(spec_for, tmp_path):
    records = preferences(5)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "pairs.parquet")
    with (tmp_path / "pairs.csv").open("w", newline="", encoding="utf-8-sig") as file:
        writer = csv.DictWriter(file, list(records[0]))
        writer.writeheader()
        writer.writerows({name: json.dumps(value) for name, value in record.items()} for record in records)
    expected, _ = pairs_in(spec_for(records))
    assert len(expected) == 5
    for name in ("pairs.parquet", "pairs.csv"):
        assert pairs_in(spec_for(tmp_path / name))[0] == expected


def test_only_the_last_answers_have_a_loss_and_the_system_message_stays(spec_for):
    earlier = [user("Hi"), assistant("Hello"), user("Sky?")]
    record = {
        "system": "Be brief",
        "chosen": [*earlier, assistant("Blue")],
        "rejected": [*earlier, assistant("Green")],
    }
    before = "[system]Be brief$[user]Hi$[assistant]Hello$"
    assert pairs_in(spec_for([record]))[0] == [(before + PAIR[0], before + PAIR[1])]


def test_two_whole_texts_get_no_template_and_are_cut_between_words(spec_for):
    record = {"chosen": "Human: Sky? Assistant: Blue", "rejected": "Human: Sky? Assistant: Black"}
    assert pairs_in(spec_for([record]))[0] == [
        ("Human: Sky? Assistant:⟦ Blue$⟧", "Human: Sky? Assistant:⟦ Black$⟧")
    ]


TIES = [
    ({"prompt": "Sea?", "chosen": "Blue", "rejected": "Blue"}, "its two answers are equal"),
    ({"prompt": "Sea?", "chosen": " ", "rejected": "Blue"}, "its chosen answer is empty"),
    (
        {"chosen": [user("Sea?"), assistant("Blue")], "rejected": [user("Sea?"), assistant("")]},
        "its rejected answer is empty",
    ),
]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        *TIES,
        ({"prompt": "Sea?", "chosen": "Blue"}, "dpo needs `chosen` and `rejected`"),
        (
            {"chosen": [user("Sea?"), assistant("A")], "rejected": [user("Sky?"), assistant("B")]},
            "the two sides begin differently",
        ),
        ({"prompt": "Sea?", "chosen": "Blue", "rejected": [assistant("Red")]}, "one answer is a text"),
    ],
)
def test_a_bad_pair_is_refused_by_its_line(spec_for, record, message):
    with pytest.raises(DataError, match=f"pairs.jsonl.*2: {message}"):
        pairs_in(spec_for([{"prompt": "Sky?", "chosen": "Blue", "rejected": "Green"}, record]))


def test_ties_and_long_pairs_are_left_out_only_with_a_count(spec_for):
    good = {"prompt": "Sky?", "chosen": "Blue", "rejected": "Green"}
    records = [good, *(record for record, _ in TIES), good | {"rejected": "Green" * 80}]
    pairs, warnings = pairs_in(spec_for(records, "dpo.skip_ties=true"))
    assert pairs == [PAIR]
    assert "is empty, so it is left out (3 pairs)" in warnings[0]
    assert "do not fit train.seq_len together, so it is left out (1 pair)" in warnings[1]


def test_the_default_length_holds_both_sides_of_the_longest_pair(spec_for, tmp_path):
    record = {"prompt": "Sky?", "chosen": "B" * 400, "rejected": "G" * 400}
    spec = spec_for([record], "train={steps: 1}")
    assert LocalCache(tmp_path).build(spec).spec.train.seq_len == 1024


def test_no_prompt_is_both_trained_on_and_held_out(spec_for, tmp_path):
    records = [
        {"prompt": f"<{n}>", "chosen": "Blue", "rejected": f"No {k}"} for k in range(5) for n in range(40)
    ]
    cache = LocalCache(tmp_path)
    pinned = cache.build(spec_for(records, "data.validation=0.2", "train.steps=30"))

    def prompts_in(rows):
        examples = (each for row in rows for each in np.split(row, np.flatnonzero(row & STARTS_EXAMPLE)))
        texts = (bytes(np.minimum(each & ID_BITS, 255).tolist()) for each in examples)
        return {text.partition(b">")[0] for text in texts if b">" in text}

    trained = prompts_in(np.concatenate(cache.batches(pinned)))
    held_out = prompts_in(cache.loader(pinned).validation()[0].sequences)
    assert len(held_out) == 8
    assert len(trained | held_out) == len(trained) + len(held_out) == 40
