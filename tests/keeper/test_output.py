"""A command's output, through a real pipe."""

import fcntl
import json
import os

import pytest

from raytrain.keeper import output
from raytrain.keeper.output import OutputReader


def read(*chunks):
    """Returns the log lines, the records and the progress that come of these writes."""
    read_end, write_end = os.pipe()
    reader = OutputReader(read_end)
    with os.fdopen(write_end, "wb", buffering=0) as pipe:
        for chunk in chunks:
            pipe.write(chunk)
    reader.close()

    lines = []
    records = []
    while reader.has_more:
        new_lines, new_records = reader.take_batch(is_over=True)
        lines += [text for _, text in new_lines]
        records += new_records
    return lines, records, reader.progress()


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_lines_are_the_same_however_they_arrive(size):
    text = "é\r\n\n\x1b[31mred\x1b[0m\n1%\r2%\r3%\nno end".encode() + b"\xff\x00"
    chunks = [text[start : start + size] for start in range(0, len(text), size)]
    lines, _, _ = read(*chunks)
    assert lines == ["é", "", "red", "3%", "no end\ufffd\ufffd"]


def test_a_flood_keeps_its_start_its_end_and_its_curve(monkeypatch):
    monkeypatch.setattr(output, "BURST_BYTES", 1000)
    flood = b"bar\r" + b"y\n" * 100_000
    lines, records, _ = read(b"first\n", flood, b'{"step": 7, "loss": 2.5}\n', flood, b"last\n")
    assert lines[0] == "first"
    assert lines[-1] == "last"
    assert len(lines) < 130
    assert "bytes of output are left out" in lines[-101]
    assert records == [{"step": 7, "loss": 2.5}]


def test_json_lines_keep_numbers_and_say_what_the_curve_lacks():
    custom_metrics = {f"m{n}": n for n in range(40)}
    printed = [
        {"loss": 3, "note": "text", "done": True},
        {"loss": 2, **custom_metrics},
        {"unrelated": 1},
        [1],
    ]
    _, records, progress = read(*(json.dumps(value).encode() + b"\n" for value in printed))
    assert len(records) == 2
    assert records[0] == {"step": 1, "loss": 3}
    assert len(records[1]) == 2 + 32
    assert progress.step == 2
    assert "does not number its steps" in progress.warnings[0]
    assert "32 metrics" in progress.warnings[1]


def test_a_trainers_dict_takes_the_step_of_the_bar_that_follows_it():
    bar = b"\r %d%%|#  | %d/100 [00:01<00:09,  9.00it/s]"
    logged = b"\r   \r{'loss': '2.5', 'learning_rate': '0.001', 'epoch': '0.1'}\n"
    _, records, progress = read(bar % (8, 8), logged, bar % (10, 10))
    assert [(record["step"], record["loss"]) for record in records] == [(10, 2.5)]
    assert progress.step == 10
    assert progress.total_steps == 100


def test_a_pipe_is_read_in_a_process_with_many_open_files():
    read_end, write_end = os.pipe()
    reader = OutputReader(fcntl.fcntl(read_end, fcntl.F_DUPFD, 1024))
    os.close(read_end)
    os.write(write_end, b"hello\n")
    os.close(write_end)
    reader.close()
    lines, _ = reader.take_batch(is_over=True)
    assert [text for _, text in lines] == ["hello"]
