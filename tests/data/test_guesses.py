"""Where the meaning of a record is in doubt, it is refused. Where it is plain, it is read."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from tokenizers import Tokenizer

from raytrain.data.tokenizers.store import train_bpe
from raytrain.errors import DataError
from tests.support.previews import seen, seen_in

BODY = "The ferry left at noon and came back at dusk."
LONG = "train.seq_len=64"


def seen_in_json(tmp_path, value, **keys):
    (tmp_path / "d.json").write_text(json.dumps(value, indent=1))
    return seen({"path": str(tmp_path / "d.json"), **keys})[0]


@pytest.mark.parametrize(
    ("value", "keys"),
    [
        ({"title": "Day 1", "body": BODY, "tags": ["news", "sea"]}, {}),
        ({"words": BODY, "tags": ["news", "sea"]}, {}),
        ({"text": BODY, "links": [{"text": "Home"}]}, {}),
        ({"version": "1.0", "count": 1, "data": [{"text": BODY}]}, {}),
        ({"about": "A set of notes", "data": [{"text": BODY}]}, {"records": "data"}),
        ({"set": {"rows": [BODY]}}, {"records": "set.rows"}),
    ],
)
def test_a_json_files_list_is_its_records_only_if_it_holds_nothing_else_or_is_named(tmp_path, value, keys):
    assert seen_in_json(tmp_path, value, **keys) == [f"⟦{BODY}$⟧"]


@pytest.mark.parametrize(
    ("value", "keys", "message"),
    [
        ({"title": "A day at sea", "paragraphs": [BODY, BODY]}, {}, "set `records: paragraphs`"),
        ({"title": "A day", "summary": BODY, "body": BODY}, {}, "cannot tell which column"),
        ({"data": {"text": BODY}}, {"records": "data"}, '"data" is no list of records'),
    ],
)
def test_a_json_file_of_unclear_shape_is_refused(tmp_path, value, keys, message):
    with pytest.raises(DataError, match=message):
        seen_in_json(tmp_path, value, **keys)


@pytest.mark.parametrize(
    "answer", [{"answer": "Paris"}, {"Response": "Paris"}, {"answer": 4}, {"answers": ["Paris"]}]
)
def test_a_text_beside_an_answer_is_refused_until_the_source_says_what_it_is(tmp_path, answer):
    records = [{"text": "What is it?", **answer}]
    with pytest.raises(DataError, match='"text" lies beside the answer'):
        seen_in(tmp_path, records)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "d.parquet")
    with pytest.raises(DataError, match='"text" lies beside the answer'):
        seen(tmp_path / "d.parquet")
    assert seen_in(tmp_path, records, column="text")[0] == ["⟦What is it?$⟧"]


def test_an_answer_in_a_late_record_is_refused_too(tmp_path):
    with pytest.raises(DataError, match=r"d\.jsonl:1201: .* beside the answer"):
        seen_in(tmp_path, [*[{"text": BODY}] * 1200, {"text": "Why?", "answer": "So."}])


@pytest.mark.parametrize("beside", [{"target": 1}, {"output": "at dusk."}, {"answer": None}])
def test_a_class_or_an_answer_that_the_text_holds_is_no_doubt(tmp_path, beside):
    assert seen_in(tmp_path, [{"text": BODY, **beside}]) == ([f"⟦{BODY}$⟧"], [])


def test_roles_are_read_as_the_source_names_them(tmp_path):
    messages = [{"role": "Customer", "content": "Hi"}, {"role": "agent", "content": "Hello"}]
    found = seen_in(
        tmp_path, [{"messages": messages}], LONG, roles={"customer": "user", "Agent": "assistant"}
    )
    assert found == (["User:\nHi\n\nAssistant:\n⟦Hello$⟧"], [])


@pytest.mark.parametrize(
    ("field", "unlearnt"),
    [
        ("value", {"loss_weight": 0.0}),
        ("text", {"loss": False}),
        ("content", {"masked": True}),
        ("text", {"train": False}),
    ],
)
def test_other_trainers_parts_and_weights(tmp_path, field, unlearnt):
    def message(role, text, **more):
        return {"role": role, "content": [{"type": "text", field: text}], **more}

    messages = [message("user", "A", **unlearnt), message("assistant", "B", **unlearnt), message("user", "C")]
    (document,), warnings = seen_in(
        tmp_path, [{"messages": [*messages, message("assistant", "D", loss_weight=1.0)]}], LONG
    )
    assert document.replace("\n", "") == "User:AAssistant:B$User:CAssistant:⟦D$⟧"
    assert not warnings


def test_a_number_keeps_its_spelling(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"prompt": "Version: ", "completion": 1.10}\n')
    assert seen(tmp_path / "d.jsonl", LONG)[0] == ["Version: ⟦1.10$⟧"]


@pytest.mark.parametrize(
    "text",
    ["किताब पहाड़ी मिठाई", "தமிழ் மொழி இனிமை", "كَتَبَ وَلَدٌ دَرْسًا", "cafe\u0301 nai\u0308ve vie\u0323\u0302t"],
)
def test_a_trained_tokenizer_keeps_combining_marks_with_their_letters(text):
    tokenizer = Tokenizer.from_str(train_bpe([text] * 9, 400).definition)
    assert len(tokenizer.encode(text).ids) == 3
