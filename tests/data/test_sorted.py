"""A sorted corpus: a short run, its validation and its tokenizer draw on all parts of it."""

import gzip
import json
import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain.data.cache import coverage
from raytrain.data.cache.shards import map_shard
from raytrain.data.loading.plans import needs_to_start
from raytrain.data.selection import survey
from raytrain.data.sources.readers import blocks
from raytrain.data.tokenizers import sampling
from raytrain.errors import DataError
from tests.support.samples import tiny_spec, write_texts
from tests.support.sides import sides_of, text_of

TOPICS = ("alpha", "beta", "gamma", "delta")
TEXTS = [f"{topic} {topic} é {number} {topic}." for topic in TOPICS for number in range(4000)]
LINES = "".join(json.dumps({"id": number, "body": text}) + "\n" for number, text in enumerate(TEXTS))


@pytest.fixture(autouse=True)
def _everything_smaller(monkeypatch, small_shards):
    """The corpus of 450 kB is then 15 windows long."""
    monkeypatch.setattr(coverage, "FILE_WINDOW", 30_000)
    monkeypatch.setattr(coverage, "FILE_VALIDATION_SHARDS", 8)
    monkeypatch.setattr(coverage, "SCORED_FROM_BYTES", 30_000)
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 1000)
    monkeypatch.setattr(blocks, "MAX_BLOCK_BYTES", 8000)
    monkeypatch.setattr(blocks, "MAX_WHOLE_DOCUMENT_BYTES", 4000)
    monkeypatch.setattr(survey, "MAX_SOURCE_LENGTH", 4000)
    monkeypatch.setattr(sampling, "SAMPLE_CHARS", 20_000)


def write_arrow(path):
    table = pa.table({"text": TEXTS})
    with pa.ipc.new_file(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=50)


def write_folder(path):
    path.mkdir()
    for start in range(0, len(TEXTS), 40):
        content = "".join(json.dumps({"text": text}) + "\n" for text in TEXTS[start : start + 40])
        (path / f"{start:06}.jsonl.gz").write_bytes(gzip.compress(content.encode()))


def write_ids(path):
    documents = [[*text.encode(), 256] for text in TEXTS]
    path.write_bytes(np.concatenate(documents).astype("<u2").tobytes())
    path.with_suffix(".ds.index").write_bytes(np.cumsum(list(map(len, documents))).astype("<u8").tobytes())


def as_windows_saves(text):
    return lambda path: path.write_bytes(("\ufeff" + text.replace("\n", "\r\n")).encode())


SEEKABLE = {
    "a.jsonl": (as_windows_saves(LINES), {}),
    "lines.txt": (as_windows_saves("\n".join(TEXTS)), {"documents": "line"}),
    "paragraphs.txt": (as_windows_saves("\n \n".join(TEXTS)), {"documents": "blank_line"}),
    "marked.txt": (as_windows_saves("\n*\n".join(TEXTS)), {"separator": "\n*\n"}),
    "a.parquet": (lambda path: pq.write_table(pa.table({"text": TEXTS}), path, row_group_size=50), {}),
    "a.arrow": (write_arrow, {}),
    "folder": (write_folder, {}),
    "a.ds": (write_ids, {}),
}
UNSEEKABLE = {
    "a.jsonl.gz": (lambda path: path.write_bytes(gzip.compress(LINES.encode())), {}),
    "a.csv": (as_windows_saves("\n".join(["text", *TEXTS])), {}),
    "one-group.parquet": (lambda path: pq.write_table(pa.table({"text": TEXTS}), path), {}),
}


def source_of(tmp_path, name):
    write, keys = (SEEKABLE | UNSEEKABLE)[name]
    write(tmp_path / name)
    return {"path": str(tmp_path / name), **keys}


def assert_even(ids):
    counts = Counter(re.findall("|".join(TOPICS), text_of(ids)))
    assert [counts[topic] / counts.total() for topic in TOPICS] == pytest.approx([0.25] * 4, abs=0.12)


@pytest.mark.parametrize("name", [*SEEKABLE, *UNSEEKABLE])
def test_a_short_run_and_its_validation_see_every_part_and_nothing_is_lost(cache, tmp_path, name):
    changes = ["train.steps=60", "data.validation=0.2", "data.validation_bytes=4000"]
    spec = tiny_spec(source_of(tmp_path, name), overrides=changes)
    pinned = cache.pin(spec)
    cache.wait_for(needs_to_start(pinned.spec, pinned.plan))
    (entry,) = cache.index.summaries()
    assert entry.complete == (name in UNSEEKABLE)
    assert entry.complete or entry.tokens < 60_000
    assert ("can be read only from its start" in "".join(pinned.notes)) == (name in UNSEEKABLE)

    pinned = cache.build(spec)
    assert_even(cache.batches(pinned))
    assert_even(cache.loader(pinned).validation()[0].sequences)
    sides = sides_of(cache, pinned)
    assert sorted(sides.trained + sides.validation) == sorted(TEXTS)


@pytest.mark.parametrize("between", ["\n", " ", ""])
def test_one_long_document_is_read_in_blocks_and_keeps_every_character(cache, tmp_path, between):
    whole = between.join(TEXTS if between else (text.replace(" ", "漢") for text in TEXTS))
    (tmp_path / "a.txt").write_text(whole)
    pinned = cache.build(tiny_spec(tmp_path / "a.txt", overrides=["train.steps=60", "data.validation=0"]))
    assert_even(cache.batches(pinned))
    shards = range(len(cache.layout(pinned.plan.sources[0].key).shards))
    ids = np.concatenate(
        [map_shard(cache.repair(pinned.plan.sources[0].key, n), None).train.ids for n in shards]
    )
    assert Counter(text_of(ids)) == Counter(whole + "\x01")


@pytest.mark.parametrize("name", ["a.jsonl", "a.jsonl.gz"])
def test_the_tokenizer_learns_from_every_part(cache, tmp_path, name):
    pinned = cache.pin(tiny_spec(source_of(tmp_path, name), overrides=["data.tokenizer={train: 300}"]))
    vocabulary = json.loads(cache.tokenizers.get(pinned.plan.tokenizer).definition)["model"]["vocab"]
    assert {f"Ġ{topic}" for topic in TOPICS} <= vocabulary.keys()


def test_a_large_validation_file_is_scored_from_all_over(cache, tmp_path):
    other = write_texts(tmp_path / "other.jsonl", ["Other text, and more of it. " * 9])
    changes = [f"data.validation=[{source_of(tmp_path, 'a.jsonl')['path']}]", "data.validation_bytes=4000"]
    assert_even(cache.loader(cache.build(tiny_spec(other, overrides=changes))).validation()[0].sequences)


def test_a_window_that_is_given_starts_an_unseekable_source_at_once(cache, tmp_path):
    pinned = cache.pin(tiny_spec(source_of(tmp_path, "a.csv") | {"shuffle_window": 5000}))
    cache.wait_for(needs_to_start(pinned.spec, pinned.plan))
    assert not cache.index.summaries()[0].complete
    assert not pinned.notes


def test_a_fault_in_a_block_is_named_at_its_line(cache, tmp_path):
    (tmp_path / "a.jsonl").write_text(LINES.replace('{"id": 9000,', '{"id" 9000,'))
    with pytest.raises(DataError, match=r"a\.jsonl:9001: not valid JSON"):
        cache.build(tiny_spec(tmp_path / "a.jsonl"))
