"""A small input that would take all the memory, or all the time."""

import subprocess
import sys

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from raytrain.data.sources.readers.examples import ExamplePicker
from raytrain.data.sources.recipes import Corpus
from raytrain.data.tokenizers import chat
from raytrain.data.tokenizers.store import bytes_tokenizer
from raytrain.errors import DataError

MIB = 2**20
READ_UNDER_A_CAP = """
import resource, sys
from raytrain.data.sources.readers import all_pieces
from raytrain.data.sources.recipes import Corpus, PinnedFile
from raytrain.data.sources.listing import list_files
from raytrain.errors import DataError
from raytrain.spec import Source

listed = list_files(Source(path=sys.argv[1])).files
resource.setrlimit(resource.RLIMIT_DATA, (3 * 2**30, 3 * 2**30))
for file in (PinnedFile(each.path, each.size, each.stamp, each.format, "") for each in listed):
    try:
        list(all_pieces(Corpus(file.path, (file,))))
    except DataError as error:
        print(error)
"""
PACKED = {  # a start, what is then repeated, the MiB of that, and the refusal
    "line.jsonl.zst": (b'{"text": "', b"a", 4096, ":1: a record is 128 MiB at most"),
    "lists.json.zst": (b"[", b"[],", 12, ":1: a JSON text has 4,000,000 commas"),
    "commas.csv.zst": (b"text\n", b",a", 12, ":2: a record has 4,000,000 values at most"),
    "lines.tsv.zst": (b"text\n", b'"' + b"a" * 9999 + b'\n"\t', 4096, ":2: a record is 128 MiB at most"),
}


def test_a_small_file_that_unpacks_to_a_giant_record_is_refused(tmp_path):
    for name, (start, unit, size, _) in PACKED.items():
        head, block = (pa.compress(part, "zstd", asbytes=True) for part in (start, unit * (MIB // len(unit))))
        (tmp_path / name).write_bytes(head + block * size)
    table = pa.table({"text": [b"a" * 129 * MIB]})
    pq.write_table(
        table, tmp_path / "cell.parquet", compression="zstd", use_dictionary=False, write_statistics=False
    )
    options = pa.ipc.IpcWriteOptions(compression="lz4")
    with pa.ipc.new_file(tmp_path / "cell.arrow", table.schema, options=options) as writer:
        writer.write_table(table)
    command = [sys.executable, "-c", READ_UNDER_A_CAP, tmp_path]
    refusals = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert [name for name, (*_, refusal) in PACKED.items() if name + refusal not in refusals] == []
    assert refusals.count("bytes of it unpack to 135,") == 2


@pytest.mark.parametrize(("content", "count"), [("a" * 4_000_001, 1), ("a", 2001)], ids=["long", "many"])
def test_a_giant_example_is_refused_before_it_is_tokenized(content, count):
    with pytest.raises(
        DataError, match="row 7: an example has 4,000,000 characters and 2,000 messages at most"
    ):
        record = {"messages": [{"role": "assistant", "content": content}] * count}
        list(ExamplePicker(Corpus("")).records(iter([(record, "row 7")])))


@pytest.mark.parametrize(
    ("body", "message"),
    [("", "runs for more than"), ("a" * 50_000, "writes more than")],
    ids=["time", "output"],
)
def test_a_template_that_never_ends_is_stopped(body, message, monkeypatch):
    monkeypatch.setattr(chat, "MAX_TEMPLATE_SECONDS", 0.2)
    template = "{% set r = range(99999) %}" + "{% for _ in r %}" * 3 + body + "{% endfor %}" * 3
    endless = chat.ChatTemplate(bytes_tokenizer().with_chat_template(template))
    with pytest.raises(DataError, match=f"the chat template fails on .* it {message}"):
        endless.render([{"role": "assistant", "content": "a"}])
