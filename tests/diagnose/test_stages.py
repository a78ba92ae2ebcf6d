"""A script's stages stay apart, in a file and in a command's live curve, and the first cause is named."""

import json
import math

import pytest

from raytrain.diagnose.live import LiveCurve
from tests.support.logs import CLOSING, OUT_OF_MEMORY, START, neox, traceback, trainer

NO_MEMORY = traceback(OUT_OF_MEMORY)
NO_FILE = traceback("FileNotFoundError: [Errno 2] No such file or directory: 'base/model.pt'")
BASE = "step {n:05}/{total:05} (1.00%) | loss: {loss:.6f} | lrm: 1.00 | dt: 9.00ms |\n"
MID = "step {n:05} (1.00%) | loss: {loss:.6f} | lrm: 1.00 | dt: 9.00ms |\n"
SFT = "Step {n:05}/{total:05} | Training loss: {loss:.6f}| lrm: 1.000000| num_tokens: 1,200\n"
RL = "Step {n}/{total} | Average reward: 0.25 | Average sequence length: 80.00\n"
MODDED = "step:{n}/{total} train_loss:{loss:.4f} train_time:90ms step_avg:nanms\n"
NANOGPT = "iter {n}: loss {loss:.4f}, time 25.00ms, mfu 1.00%\n"
JSON = '{{"step": {n}, "loss": {loss}}}\n'


def lines(form, steps, total=10, start=5.0):
    return "".join(form.format(n=n, total=total, loss=start - n / 100) for n in steps)


def codes(diagnosis, *severities):
    return [each.code for each in diagnosis.findings if each.severity in (severities or ("error", "warning"))]


def live(text):
    """The records of each stage, and the failure."""
    curve = LiveCurve()
    for line in text.splitlines():
        curve.read(line)
    curve.close()
    stages = [[]]
    for record in curve.take(1000, is_over=True):
        if record.pop("begins_stage", None):
            stages.append([])
        stages[-1].append(record)
    return stages, curve.failure()


def in_turns(first, second):
    return "".join(a + b for a, b in zip(first.splitlines(True), second.splitlines(True), strict=True))


TEN = range(10)
TWICE = lines(BASE, TEN) + lines(BASE, TEN)
# A log, and the records of each of its stages.
SCRIPTS = {
    "nanochat's four": (
        lines(BASE, TEN) + lines(MID, range(1, 7)) + lines(SFT, range(4), 4) + lines(RL, range(3), 3),
        [10, 6, 4, 3],
    ),
    "the same twice": (TWICE, [10, 10]),
    "with colours and CRLF": (
        "\ufeff" + TWICE.replace("loss:", "\x1b[32mloss:").replace("\n", "\r\n"),
        [10, 10],
    ),
    "a short one, then one that logs seldom": (
        lines(MODDED, range(1, 11)) + lines(MODDED, [50, 100], 100),
        [10, 2],
    ),
    "two trainers": (lines(NANOGPT, TEN) + neox(20, 2.0) + neox(30, 1.9), [10, 2]),
    "Trainer twice": (trainer([3.0, 2.9]) + CLOSING + START + trainer([1.0, 0.9, 0.8]) + CLOSING, [2, 3]),
    "no lengths": (lines(JSON, range(1, 11)) + lines(JSON, [5, 10, 15], start=2), [10, 3]),
    "named stages": (
        lines(JSON, [1, 2]).replace("{", '{"stage": "a", ')
        + lines(JSON, [3]).replace("{", '{"stage": "b", '),
        [2, 1],
    ),
    "resumed with no length": (lines(JSON, range(1, 11)) + lines(JSON, range(5, 13)), [18]),
    "resumed after a crash": (lines(BASE, range(7)) + NO_MEMORY + lines(BASE, range(3, 10)), [14]),
    "retried after a crash": (lines(BASE, range(7)) + NO_MEMORY + lines(BASE, TEN), [17]),
    "extended": (lines(BASE, TEN) + lines(BASE, range(10, 20), 20), [20]),
    "extended from a checkpoint": (
        lines(BASE, TEN) + "Resuming from step 5\n" + lines(BASE, range(5, 20), 20),
        [25],
    ),
    "two ranks, one a step behind": (
        lines(BASE, [0]) + in_turns(lines(BASE, range(1, 10)), lines(BASE, range(9))),
        [10],
    ),
    "two buffered ranks, twice": (
        2 * (lines("[rank0]:" + BASE, TEN) + lines("[rank1]:" + BASE, TEN)),
        [10, 10],
    ),
    "JSON from two ranks": (in_turns(lines("0: " + JSON, TEN), lines("1: " + JSON, TEN)), [10]),
}


@pytest.mark.parametrize(("text", "sizes"), SCRIPTS.values(), ids=SCRIPTS)
def test_stages_are_told_from_resumes_and_ranks(doctor, text, sizes):
    assert [len(stage) for stage in live(text)[0]] == sizes
    assert doctor(text).stage == len(sizes)


def test_a_validation_before_the_first_step_belongs_to_the_new_stage(doctor):
    validation = "Step 00000 | Validation loss: 1.250000\n"
    text = lines(BASE, TEN) + validation + lines(SFT, range(3), 4) + "Step 00003 | Validation loss: 1.1\n"
    first, second = live(text)[0]
    assert not any("val_loss" in record for record in first)
    assert second[0] == {"step": 0, "val_loss": 1.25}
    assert doctor(text).headline == "Finished at step 4 in stage 2, loss 4.98: nothing wrong found."
    assert live(lines(BASE, TEN) + validation + NO_MEMORY)[0][1] == [{"step": 0, "val_loss": 1.25}]


@pytest.mark.parametrize("stage", [1, 2])
def test_a_nan_in_any_stage_is_an_error(doctor, stage):
    parts = [lines(BASE, TEN)]
    parts.insert(stage - 1, lines(SFT, range(5)) + lines(SFT, range(5, 10), start=math.nan))
    found = doctor(*parts)
    assert codes(found) == ["loss_nan"]
    assert found.findings[0].message.startswith(f"Stage {stage}: The loss was NaN or infinite at step 6")


def test_a_stage_in_no_known_format_is_not_taken_for_healthy(doctor):
    form = "tuning, it {n} -> loss={loss:.3f}\n"
    assert codes(doctor(lines(BASE, TEN), lines(form, TEN))) == ["unread_steps"]
    assert codes(doctor(lines(BASE, TEN), lines(form, TEN, start=math.nan)), "error") == ["loss_nan"]


@pytest.mark.parametrize(
    ("parts", "code", "cause"),
    [
        ([NO_MEMORY, NO_FILE, NO_FILE], "out_of_memory", "CUDA out of memory"),
        ([NO_MEMORY, START, NO_FILE, traceback("KeyError: 'loss'")], "out_of_memory", "CUDA out of memory"),
        ([lines(BASE, range(5)), NO_MEMORY, NO_FILE], "out_of_memory", "CUDA out of memory"),
        ([lines(BASE, range(5)), NO_MEMORY, lines(SFT, TEN)], "out_of_memory", "CUDA out of memory"),
        (
            [lines(BASE, TEN), "Minimum validation bpb: 1.0\n", NO_MEMORY, NO_FILE],
            "failed_start",
            "CUDA out of memory",
        ),
        ([lines(BASE, range(5)), "run.sh: line 3: 41 Killed   python a.py\n", NO_FILE], "killed", "Killed"),
        ([traceback("ValueError: no shards"), NO_FILE], "traceback", "no shards"),
    ],
)
def test_the_first_cause_is_named(doctor, parts, code, cause):
    finding = doctor(*parts).findings[0]
    assert finding.code == code
    assert cause in finding.message
    assert cause in live("".join(parts))[1]


def test_modded_nanogpt_without_a_training_loss(doctor):
    text = ""
    for step in range(11):
        text += f"step:{step}/10 train_time:{9 * step}ms step_avg:9.00ms\n" * bool(step)
        text += f"step:{step}/10 val_loss:{9 - step / 2} train_time:9ms step_avg:9.00ms\n" * (step % 5 == 0)
    found = doctor(text, text)
    assert (found.stage, found.step, found.eval_records, found.eval_loss) == (2, 10, 3, 4.0)
    assert not codes(found)
    assert [len(stage) for stage in live(2 * text)[0]] == [3, 3]


@pytest.mark.parametrize(
    ("training", "validation"),
    [("train_loss_step", "val_loss_epoch"), ("train/loss", "val/loss"), ("loss", "val_loss")],
)
def test_lightnings_csv(doctor, training, validation):
    rows = [f"\ufefflr-AdamW,{validation},epoch,train_loss_epoch,step,{training}"]
    for step in range(9, 60, 10):
        rows += [f"0.001,,,,{step},", f",,0,,{step},{4 - step / 100:.2f}"]
    rows += [",3.5,0,,59,", ",,0,3.7,59,"]
    found = doctor("\r\n".join(rows), "\r\n,,1,,69,3.")
    assert (found.train_records, found.eval_records, found.train_loss, found.eval_loss) == (6, 1, 3.41, 3.5)
    assert {each.metric: each.value for each in found.readings}["lr"] == 0.001


def test_a_reward_alone_hides_no_rising_loss(doctor):
    records = [{"step": step, "loss": 2 + step / 4, "reward": 0.5} for step in range(1, 21)]
    found = doctor(*(json.dumps(record) + "\n" for record in records))
    assert [each.code for each in found.findings] == ["loss_rising"]
