"""The same documents give the same batches, however they were saved."""

import csv
import gzip
import io
import json
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.data.sources.listing import list_files
from raytrain.data.sources.readers import all_pieces
from raytrain.data.sources.recipes import Corpus, PinnedFile
from raytrain.errors import DataError
from raytrain.spec import Source
from tests.support.local_cache import LocalCache
from tests.support.samples import documents, tiny_spec

DOCUMENTS = [*documents(80), 'She said, "go";\nhe went\tnorth. 漢字 🙂', "NA", "null", "007"]
TABLE = pa.table({"id": range(len(DOCUMENTS)), "Text": DOCUMENTS, "url": ["x"] * len(DOCUMENTS)})
BOM = b"\xef\xbb\xbf"


def json_lines(key="text", between="\n"):
    return between.join(json.dumps({"id": n, key: text}) for n, text in enumerate(DOCUMENTS)).encode()


def delimited(delimiter, header=("id", "content")):
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter).writerows([header, *enumerate(DOCUMENTS)])
    return out.getvalue().encode()


def arrow(write):
    sink = pa.BufferOutputStream()
    write(sink)
    return sink.getvalue().to_pybytes()


def ipc(new_writer):
    def write(sink):
        with new_writer(sink, TABLE.schema) as writer:
            writer.write_table(TABLE, max_chunksize=7)

    return arrow(write)


SAVED = {
    "bom and crlf.jsonl": (BOM + json_lines(between="\r\n\r\n") + b"\r\n", {}),
    "only-string.ndjson": (json_lines("body"), {}),
    "c4-style.json.gz": (gzip.compress(json_lines()), {}),
    "packed.jsonl.zst": (pa.compress(json_lines(), "zstd", asbytes=True), {}),
    "records.json": (json.dumps([{"text": text} for text in DOCUMENTS], indent=2).encode(), {}),
    "strings.JSON": (json.dumps({"data": DOCUMENTS}, ensure_ascii=False).encode(), {}),
    "plain.csv": (delimited(","), {}),
    "excel.csv": (BOM + delimited(";").replace(b";\nhe", b";\r\nhe") + b";\r\n", {}),
    "padded.csv": (re.sub(rb"(?m)^(\d+|id),", rb"\1, ", delimited(",")), {}),
    "named.tsv": (delimited("\t", ("text", "story")), {"column": "story"}),
    "commas.tsv": (delimited(","), {}),
    "commas in a name.TSV": (delimited("\t", ("id, or 0, or 1", "text")), {}),
    "table.parquet": (arrow(lambda sink: pq.write_table(TABLE, sink, row_group_size=9)), {}),
    "file.arrow": (ipc(pa.ipc.new_file), {}),
    "stream.arrow": (ipc(pa.ipc.new_stream), {}),
    "blank.txt": (BOM + "\n\n\n".join(DOCUMENTS).replace("\n", "\r\n").encode(), {"documents": "blank_line"}),
    "marked.md": ("\n<|endoftext|>\n".join(DOCUMENTS).encode(), {"separator": "<|endoftext|>"}),
    "unnamed.dat": (json_lines(), {"format": "jsonl"}),
}


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clean")
    (folder / "clean.jsonl").write_bytes(json_lines())
    return LocalCache(folder).everything(tiny_spec(folder / "clean.jsonl"))


@pytest.mark.parametrize("name", SAVED)
def test_every_format_gives_the_same_batches_and_validation_data(name, cache, tmp_path, expected):
    content, settings = SAVED[name]
    (tmp_path / name).write_bytes(content)
    assert cache.everything(tiny_spec({"path": str(tmp_path / name), **settings})) == expected
    assert expected[1]


@pytest.mark.parametrize("pattern", ["", "**/*.txt"])
def test_a_folder_or_glob_of_files_is_a_document_each(pattern, cache, tmp_path, expected):
    folder = tmp_path / "notes [2026]"
    (folder / "inner").mkdir(parents=True)
    for number, text in enumerate(DOCUMENTS):
        (folder / "inner" / f"{number:03}.txt").write_text(f"{text}\n", encoding="utf-8")
    (folder / ".DS_Store").write_bytes(b"\0\1")
    (folder / "cover.png").write_bytes(b"\x89PNG")
    spec = tiny_spec(folder / pattern)
    assert cache.everything(spec) == expected
    assert pattern or "cover.png" in cache.pin(spec).notes[0]


def test_a_tsv_of_one_column_keeps_its_commas(cache, tmp_path):
    (tmp_path / "one.tsv").write_text("text\na,b;c\n")
    pinned = cache.build(tiny_spec(tmp_path / "one.tsv", overrides=["train.seq_len=5", "data.validation=0"]))
    assert cache.batches(pinned)[0, 0].tolist() == [*b"a,b;c", 256]


def test_an_index_beside_a_named_file_does_not_make_it_tokenized_data(cache, tmp_path, expected):
    (tmp_path / "a.jsonl").write_bytes(json_lines())
    (tmp_path / "a.jsonl.idx").write_bytes(b"offsets")
    assert cache.everything(tiny_spec(tmp_path / "a.jsonl")) == expected


def test_documents_are_packed_with_an_end_token(cache, tmp_path):
    (tmp_path / "lines.txt").write_text("ab\n\ncd\n")
    source = {"path": str(tmp_path / "lines.txt"), "documents": "line"}
    pinned = cache.build(tiny_spec(source, overrides=["train.seq_len=5", "data.validation=0"]))
    assert cache.batches(pinned)[0, 0].tolist() == [*b"ab", 256, *b"cd", 256]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{"text": "x"}\n\n{"text": "y\n', "a.jsonl:3: not valid JSON"),
        ("a.jsonl", b'{"text": "x"}\n{"other": "y"}\n', 'a.jsonl:2: the record has no "text"'),
        ("a.jsonl", b'{"text": "x"}\n{"text": null}\n', "a.jsonl:2: expected text, not null"),
        ("a.jsonl", b'{"q": "x", "a": "y"}\n', "The columns are: q, a"),
        ("a.txt", "one\ntwo\ncafé".encode("latin-1"), "a.txt:3: not UTF-8"),
        ("a.txt", "one".encode("utf-16"), "a.txt:1: not UTF-8"),
        ("a.txt", b"", "a.txt: the source is empty"),
        ("a.txt", b"\n \n", "a.txt: the source is empty"),
        ("a.txt", b"too short", "a.txt is shorter than one sequence"),
        ("a.csv", b"id,text\n1,x\n2,y,z\n", "a.csv:3: 3 fields, where the header on line 1 has 2"),
        ("a.csv", b"Report,,\n,,\nid,url,text\n1,x,y\n", "a.csv:1, taken as the header: cannot tell"),
        ("a.jsonl", b'[\n{"text": "x"}\n]', "a.jsonl:1: this is a JSON list"),
        ("a.csv", b'id,text\n1,"x\n2,y\n', "a.csv:2: broken quoting"),
        ("a.jsonl.gz", gzip.compress(json_lines(), mtime=0)[:-40], "a.jsonl.gz: cannot be read"),
        ("a.parquet", b"PAR1 and no more", "a.parquet: cannot be read"),
    ],
    ids=range(15),
)
def test_a_broken_source_names_its_file_and_line(name, content, message, cache, tmp_path):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=message):
        cache.build(tiny_spec(tmp_path / name))


@given(
    name=st.sampled_from(sorted(SAVED)),
    changes=st.lists(
        st.tuples(st.integers(-600, 300), st.sampled_from(b'\0\1\n\t",[]{}\\\x7f\xff')), max_size=3
    ),
)
def test_any_damage_gives_documents_or_a_refusal(tmp_path_factory, name, changes):
    path, content = tmp_path_factory.getbasetemp() / name, bytearray(SAVED[name][0])
    for place, byte in changes:
        content[place] = byte
    path.write_bytes(content)
    (file,) = list_files(Source(path=str(path))).files
    corpus = Corpus(name, (PinnedFile(file.path, file.size, file.stamp, file.format, ""),))
    try:
        assert all(piece.content.encode() for piece in all_pieces(corpus))
    except DataError as refusal:
        assert name in str(refusal)
