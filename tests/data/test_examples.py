"""Chats, and prompts with completions: from records to marked rows."""

import csv
import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain.errors import DataError
from raytrain.types.token_flags import ID_BITS, NOT_A_TARGET, STARTS_EXAMPLE
from tests.support.local_cache import LocalCache
from tests.support.samples import chats, documents, tiny_spec, write_corpus, write_records

TURNS = "{% for m in messages %}[{{ m.role }}]{{ CONTENT }}[end]{% endfor %}"
TURNS += "{{ '[assistant]' if add_generation_prompt }}"


def examples_in(tmp_path, source, *changes):
    """Each example of an epoch as its whole text, and the text that is learnt."""
    cache = LocalCache(tmp_path)
    spec = tiny_spec(
        source, overrides=["train.seq_len=400", "data.validation=0", "train.batch_size=1", *changes]
    )
    pinned, found = cache.build(spec), set()
    for row in cache.batches(pinned)[:, 0, :-1]:
        for ids in np.split(row, np.flatnonzero(row & STARTS_EXAMPLE)):
            texts = (
                bytes(np.minimum(part & ID_BITS, 255).tolist()) for part in (ids, ids[ids < NOT_A_TARGET])
            )
            found.add(tuple(text.replace(b"\xff", b"$").decode() for text in texts))
    return {pair for pair in found if pair[1]}, cache.warnings


def turns(*contents):
    return [
        {"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)
    ]


def test_only_answers_and_their_ends_are_learnt(tmp_path):
    records = [
        {"messages": [{"role": "system", "content": "Be brief"}, *turns("Café?", "Oui é", "More", "No")]}
    ]
    assert examples_in(tmp_path, write_records(tmp_path / "c.jsonl", records))[0] == {
        ("System:\nBe brief\n\nUser:\nCafé?\n\nAssistant:\nOui é$User:\nMore\n\nAssistant:\nNo$", "Oui é$No$")
    }


def test_a_pair_goes_through_a_template_if_there_is_one(tmp_path):
    path = write_records(tmp_path / "p.jsonl", [{"prompt": "1+1=", "completion": "2"}])
    template = "data.chat_template=" + TURNS.replace("CONTENT", "m.content")
    assert examples_in(tmp_path, path)[0] == {("1+1=2$", "2$")}
    assert examples_in(tmp_path, path, template)[0] == {("[user]1+1=[end][assistant]2[end]", "2[end]")}


def test_answers_inside_a_prompt_are_not_learnt(tmp_path):
    messages = turns("a", "b", "c", "d")
    path = write_records(tmp_path / "p.jsonl", [{"prompt": messages[:3], "completion": messages[3:]}])
    assert [learnt for _, learnt in examples_in(tmp_path, path)[0]] == ["d$"]


def test_a_template_that_rewrites_earlier_turns(tmp_path):
    content = "m.content if loop.last else m.content.split('</think>')[-1]"
    path = write_records(
        tmp_path / "c.jsonl", [{"messages": turns("a", "<think>x</think>b", "c", "<think>y</think>d")}]
    )
    ((_, learnt),) = examples_in(tmp_path, path, "data.chat_template=" + TURNS.replace("CONTENT", content))[0]
    assert learnt == "b[end]<think>y</think>d[end]"


def test_every_way_to_save_examples_gives_the_same_rows(tmp_path):
    records, roles = chats(20), {"user": "Human", "assistant": "gpt"}
    shared = [
        {
            "id": 1,
            "Conversations": [{"from": roles[m["role"]], "value": m["content"]} for m in record["messages"]],
        }
        for record in records
    ]
    (tmp_path / "sharegpt.json").write_text(
        json.dumps(shared, indent=1), encoding="utf-8-sig", newline="\r\n"
    )
    pq.write_table(pa.Table.from_pylist([each | {"prompt": "x"} for each in records]), tmp_path / "c.parquet")
    expected = examples_in(tmp_path, write_records(tmp_path / "c.jsonl", records))[0]
    assert len(expected) == 20
    assert [examples_in(tmp_path, tmp_path / name)[0] for name in ("sharegpt.json", "c.parquet")] == [
        expected
    ] * 2
    pairs = [{"Prompt": text[:9], "completion": text[9:40]} for text in documents(9)]
    with (tmp_path / "p.csv").open("w", encoding="utf-8-sig", newline="") as file:
        writer = csv.DictWriter(file, ["completion", "Prompt"], delimiter=";")
        writer.writeheader()
        writer.writerows(pairs)
    as_lines = examples_in(tmp_path, write_records(tmp_path / "p.jsonl", pairs))[0]
    assert examples_in(tmp_path, tmp_path / "p.csv")[0] == as_lines


def test_long_examples_are_cut_or_left_out_with_a_warning(tmp_path):
    pairs = [{"prompt": p, "completion": c} for p, c in (("a", "b" * 500), ("c" * 500, "d"), ("e", "f"))]
    found, warnings = examples_in(tmp_path, write_records(tmp_path / "p.jsonl", pairs))
    assert {learnt for _, learnt in found} == {
        "b" * 399,
        "f$",
    } and "2 examples of p.jsonl did not fit" in warnings[0]
    with pytest.raises(DataError, match="no answer is left"):
        examples_in(tmp_path, write_records(tmp_path / "q.jsonl", pairs[1:2]))


def test_rows_are_nearly_full_and_mix_with_text(tmp_path):
    cache = LocalCache(tmp_path)
    sources = write_records(tmp_path / "c.jsonl", chats(500)), write_corpus(tmp_path / "text.txt", 300)
    rows = cache.batches(cache.build(tiny_spec(*sources, overrides=["train.seq_len=1024"]))).reshape(-1, 1025)
    packed = rows[rows[:, 0] > ID_BITS]
    assert 10 < len(packed) < len(rows) - 10 and (rows[rows[:, 0] <= ID_BITS] <= 256).all()
    assert (packed == NOT_A_TARGET | STARTS_EXAMPLE).mean() < 0.08


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"messages": turns("alone")}, ":2: the chat has no message from the assistant"),
        ({"messages": [{"role": "user"}]}, ":2: the content of message 1: expected text, not null"),
        ({"messages": "hello"}, ":2: expected a list of messages"),
        ({"text": "hello"}, ':2: the record has no "messages"'),
    ],
)
def test_a_bad_example_is_named_with_its_line(tmp_path, record, message):
    with pytest.raises(DataError, match=message):
        examples_in(tmp_path, write_records(tmp_path / "c.jsonl", [*chats(1), record]))


def test_a_failing_template_and_a_source_without_examples_are_named(tmp_path):
    path = write_records(tmp_path / "c.jsonl", chats(2))
    with pytest.raises(DataError, match=r"the chat template fails on .*: no users"):
        examples_in(tmp_path, path, "data.chat_template={{ raise_exception('no users') }}")
    with pytest.raises(DataError, match="an example needs a list of `messages`"):
        examples_in(
            tmp_path, {"path": str(write_records(tmp_path / "t.jsonl", [{"text": "a"}])), "examples": True}
        )


def test_a_role_counts_whatever_its_case_and_spaces_but_must_be_there(tmp_path):
    messages = turns("a", "b", "c", "d")
    messages[1]["role"] = " Assistant "
    path = write_records(tmp_path / "c.jsonl", [{"messages": messages}])
    assert [learnt for _, learnt in examples_in(tmp_path, path)[0]] == ["b$d$"]
    messages[1]["role"] = " "
    with pytest.raises(DataError, match="message 2 has no role"):
        examples_in(tmp_path, write_records(tmp_path / "d.jsonl", [{"messages": messages}]))
