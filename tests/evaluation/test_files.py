"""Tasks from files."""

import csv
import gzip
import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain.errors import DataError
from raytrain.evaluation import tasks
from tests.support.models import task_in
from tests.support.samples import chats, questions, write_records

GOOD = {"query": "q", "choices": ["a", "b"], "gold": 1}


def test_a_file_as_people_save_it_gives_the_same_task(tmp_path):
    records = questions(9)
    clean, lines = task_in(write_records(tmp_path / "clean.jsonl", records)), list(map(json.dumps, records))
    (tmp_path / "windows.jsonl").write_bytes(("\ufeff" + "\r\n\r\n".join(lines)).encode())
    (tmp_path / "packed.jsonl.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    (tmp_path / "list.json").write_text(
        json.dumps([{k.title(): v for k, v in r.items()} for r in records], indent=1)
    )
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "table.parquet")
    with (tmp_path / "sheet.csv").open("w", newline="", encoding="utf-8-sig") as file:
        csv.writer(file).writerows(
            [list(GOOD), *([r["query"], json.dumps(r["choices"]), r["gold"]] for r in records)]
        )
    assert clean.form == "choices" and [task_in(path) for path in tmp_path.iterdir()] == [clean] * 6


@pytest.mark.parametrize(
    ("records", "line", "cause"),
    [
        ([GOOD, GOOD | {"gold": 2}], 2, "gold is 2"),
        ([GOOD, GOOD | {"gold": -1}], 2, "gold is -1"),
        ([GOOD, GOOD | {"gold": True}], 2, "gold is True"),
        ([GOOD, GOOD, GOOD | {"choices": ["a", " "]}], 3, "choice 1 is empty"),
        ([GOOD | {"choices": "a or b"}], 1, "choices is a list"),
        ([GOOD, {"text": "prose"}], 2, 'no "query"'),
        ([GOOD, [1]], 2, 'no "query"'),
        ([{"query": "q", "choices": ["a", "b"]}], 1, "of no known form"),
        ([{"a": 1, "b": 2}], 1, "sentence_good"),
        ([{"context": "a", "continuation": ""}], 1, "continuation is empty"),
        ([{"sentence_good": "a", "sentence_bad": ["b"]}], 1, "expected text"),
        (chats(2), 1, "data.test"),
    ],
)
def test_a_bad_record_is_named_with_its_file_and_line(tmp_path, records, line, cause):
    with pytest.raises(DataError) as raised:
        task_in(path := write_records(tmp_path / "task.jsonl", records))
    assert f"{path}:{line}" in str(raised.value) and cause in str(raised.value)


def test_a_last_word_is_joined_by_one_space_and_shots_never_show_the_item(tmp_path):
    records = [{"context": a, "continuation": b} for a, b in (("x", "1"), ("y ", "2"), ("z", " 3"))]
    task = task_in(path := write_records(tmp_path / "task.jsonl", records), shots=2)
    for item, own in zip(task.items, ("x 1", "y 2", "z 3"), strict=True):
        *shots, last = "".join(item.requests[0]).split("\n\n")
        assert last == own and {*shots, last} == {"x 1", "y 2", "z 3"}
    odd = write_records(
        tmp_path / "odd.jsonl", [{"context": "x", "continuation": "\ny"}]
    )  # as one of LAMBADA's
    assert task_in(odd).items[0].requests == [("x", " \ny")]
    with pytest.raises(DataError, match="3 shots take 4 different items"):
        task_in(path, shots=3)


def test_a_task_past_the_limit_is_refused_unless_its_start_is_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(tasks, "MAX_CHARS", 100)
    path = write_records(tmp_path / "corpus.jsonl", [{"text": "ten bytes."}] * 11)
    assert len(task_in(path, limit=10).items) == 10
    with pytest.raises(DataError, match="at most"):
        task_in(path)
