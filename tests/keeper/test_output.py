"""A command's output, through a real pipe."""

import json
import os

import pytest

from raytrain.keeper import output as module
from raytrain.keeper.output import Output


def read(*chunks):
    ours, theirs = os.pipe()
    output, lines, records = Output(ours), [], []
    with os.fdopen(theirs, "wb", buffering=0) as pipe:
        for chunk in chunks:
            pipe.write(chunk)
    output.close()
    while output.has_more:
        more = output.take(is_over=True)
        lines, records = lines + [text for _, text in more[0]], records + more[1]
    return lines, records, output.state()


@pytest.mark.parametrize("size", [1, 3, 1000])
def test_lines_are_the_same_however_they_arrive(size):
    text = "é\r\n\n\x1b[31mred\x1b[0m\n1%\r2%\r3%\nno end".encode() + b"\xff\x00"
    lines, _, _ = read(*(text[at : at + size] for at in range(0, len(text), size)))
    assert lines == ["é", "", "red", "3%", "no end\ufffd\ufffd"]


def test_a_flood_keeps_its_start_its_end_and_its_curve(monkeypatch):
    monkeypatch.setattr(module, "BURST_BYTES", 1000)
    flood = b"bar\r" + b"y\n" * 100_000
    lines, records, _ = read(b"first\n", flood, b'{"step": 7, "loss": 2.5}\n', flood, b"last\n")
    assert (lines[0], lines[-1]) == ("first", "last") and len(lines) < 130
    assert "bytes of output are left out" in lines[-101] and records == [{"step": 7, "loss": 2.5}]


def test_json_lines_keep_numbers_and_say_what_the_curve_lacks():
    own = {f"m{n}": n for n in range(40)}
    printed = [{"loss": 3, "note": "text", "done": True}, {"loss": 2, **own}, {"unrelated": 1}, [1]]
    _, records, (progress, notes) = read(*(json.dumps(each).encode() + b"\n" for each in printed))
    assert records[0] == {"step": 1, "loss": 3} and len(records) == 2 and len(records[1]) == 2 + 32
    assert progress[0] == 2 and "does not number its steps" in notes[0] and "32 metrics" in notes[1]


def test_a_trainers_dict_takes_the_step_of_the_bar_that_follows_it():
    bar = b"\r %d%%|#  | %d/100 [00:01<00:09,  9.00it/s]"
    logged = b"\r   \r{'loss': '2.5', 'learning_rate': '0.001', 'epoch': '0.1'}\n"
    _, records, (progress, _) = read(bar % (8, 8), logged, bar % (10, 10))
    assert [(each["step"], each["loss"]) for each in records] == [(10, 2.5)] and progress[:2] == (10, 100)
