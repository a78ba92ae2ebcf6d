"""Data that Megatron, GPT-NeoX or datatrove tokenized."""

import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.data.sources.listing import list_files
from raytrain.data.sources.readers.tokenized import dtype_of, read_ids
from raytrain.data.sources.recipes import PinnedFile
from raytrain.errors import DataError
from raytrain.spec import Source
from tests.support.samples import tiny_spec, write_megatron

AS_IT_IS = [
    "data.tokenizer=none",
    "data.validation=0",
    "train.seq_len=9",
    "train.batch_size=10",
    "train.steps=1",
]


def write_datatrove(folder, ids, dtype):
    folder.mkdir()
    for name, part in (("0.ds", ids[:40]), ("1.ds", ids[40:])):
        (folder / name).write_bytes(np.array(part, dtype).tobytes())
        (folder / f"{name}.index").write_bytes(struct.pack("<2Q", 5, len(part)))
    return folder


@pytest.mark.parametrize(
    ("write", "first"),
    [
        (lambda path, ids: write_megatron(path, ids, "<u2", 8), 65_000),
        (lambda path, ids: write_megatron(path, ids, "<i4", 4), 65_500),
        (lambda path, ids: write_datatrove(path, ids, "<u2"), 65_000),
        (lambda path, ids: write_datatrove(path, ids, "<u4"), 200_000),
    ],
)
def test_every_id_arrives_as_it_was_written(write, first, cache, tmp_path):
    ids = list(range(first, first + 91))
    pinned = cache.build(
        tiny_spec(write(tmp_path / "data", ids), overrides=[*AS_IT_IS, "model.vocab=300000"])
    )
    assert sorted(cache.batches(pinned)[0].tolist()) == [ids[n : n + 10] for n in range(0, 90, 9)]


def test_an_id_beyond_the_vocabulary_is_an_error(cache, tmp_path):
    prefix = write_megatron(tmp_path / "data", range(100), "<u2", 8)
    with pytest.raises(DataError, match="holds the id 99, beyond the model's vocabulary of 99"):
        cache.build(tiny_spec(prefix, overrides=[*AS_IT_IS, "model.vocab=99"]))


@pytest.mark.parametrize(
    ("suffix", "change", "message"),
    [
        (".bin", lambda content: content[:-2], "its index describes 200"),
        (".idx", lambda content: b"X" + content[1:], "not a Megatron index"),
        (".idx", lambda content: content[:36], "cut short"),
    ],
)
def test_a_damaged_pair_is_refused(suffix, change, message, cache, tmp_path):
    file = write_megatron(tmp_path / "data", range(100), "<u2", 8).with_suffix(suffix)
    file.write_bytes(change(file.read_bytes()))
    with pytest.raises(DataError, match=message):
        cache.build(tiny_spec(tmp_path / "data", overrides=[*AS_IT_IS, "model.vocab=100"]))


@given(
    name=st.sampled_from(["data.idx", "data.bin", "0.ds", "0.ds.index"]),
    start=st.integers(0, 80),
    dropped=st.sampled_from([0, 1, 1, 8, 999]),
    added=st.binary(max_size=1) | st.binary(min_size=8, max_size=8),
)
def test_any_damage_gives_every_byte_as_ids_or_a_refusal(tmp_path_factory, name, start, dropped, added):
    folder = write_datatrove(tmp_path_factory.mktemp("damaged") / "data", range(50), "<u2")
    write_megatron(folder / "data", range(50), "<i4", 4)
    content = (folder / name).read_bytes()
    (folder / name).write_bytes(content[:start] + added + content[start + dropped :])
    try:
        for file in list_files(Source(path=str(folder))).files:
            pinned = PinnedFile(file.path, file.size, file.stamp, file.format, "", dtype_of(file, None))
            assert sum(np.asarray(piece.content).nbytes for piece in read_ids(pinned)) == file.size
    except DataError as refusal:
        assert str(folder) in str(refusal)
