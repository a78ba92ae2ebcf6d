"""Logs of each kind give their steps, and are cut into attempts."""

import json
import math
import random
from pathlib import Path

import pytest

from raytrain.diagnose.logs import LogFollower, read_log
from raytrain.diagnose.report import diagnose
from raytrain.diagnose.trail import MAX_EVEN
from raytrain.errors import BadInput
from tests.support import logs
from tests.support.logs import CLOSING, OUT_OF_MEMORY, START, bar, step_dict, traceback, trainer

SHARED = Path(__file__).parents[3] / "shared/data"
LOSSES = [3.0, 2.6, 2.3, 2.1, 2.0, 1.9]
KINDS = {
    "Hugging Face Trainer": lambda step, loss: step_dict(loss, step / 100),
    "GPT-NeoX": logs.neox,
    "nanotron": logs.nanotron,
    "ANE trainer": logs.ane,
}


def problems(diagnosis):
    return {(each.severity, each.code) for each in diagnosis.findings if each.severity != "info"}


def values(diagnosis):
    return {reading.metric: reading.value for reading in diagnosis.readings}


def log_of(kind, losses=LOSSES):
    return "".join(KINDS[kind](step, loss) for step, loss in enumerate(losses, start=1))


def test_a_traceback_is_read_behind_any_number_of_prefixes(doctor):
    diagnosis = doctor(traceback("ValueError: no", prefix="[node] 1: " * 100))
    assert "(ValueError: no)" in diagnosis.findings[0].message


@pytest.mark.parametrize("path", sorted(SHARED.glob("logs/*")), ids=lambda path: path.name)
def test_a_real_log_gives_its_known_values(path):
    expected, trail = json.loads((SHARED / "expected.json").read_text())[f"logs/{path.name}"], read_log(path)
    found = diagnose(trail)
    assert (found.train_records, found.eval_records) == (expected["train_records"], expected["eval_records"])
    assert (found.train_loss, found.eval_loss) == (expected["last_train_loss"], expected["last_eval_loss"])
    assert next((record["loss"] for record in trail.having("loss")), None) == expected["first_train_loss"]
    assert found.total_steps == expected.get("total_steps", expected.get("max_steps", found.total_steps))
    assert any(severity == "error" for severity, _ in problems(found)) == bool(expected["went_wrong"])


@pytest.mark.parametrize("kind", KINDS)
def test_a_log_reads_the_same_however_it_was_saved(doctor, kind):
    text = log_of(kind)
    clean = doctor(text)
    assert (clean.format, clean.train_records, clean.train_loss) == (kind, 6, 1.9)
    indented = "".join(f"    {line}" for line in text.splitlines(keepends=True))
    for saved in ("\ufeff" + text, text.replace("\n", "\r\n"), text.rstrip(), indented, f"\n\n{text}\n \n"):
        assert doctor(saved) == clean


@pytest.mark.parametrize("kind", KINDS)
def test_a_half_written_line_never_gives_a_wrong_value(doctor, kind):
    line = KINDS[kind](7, 1.85)
    found = [doctor(log_of(kind), line[:cut]) for cut in range(len(line) + 1)]
    assert {(each.train_records, each.train_loss) for each in found} == {(6, 1.9), (7, 1.85)}


@pytest.mark.parametrize("kind", KINDS)
def test_a_run_that_starts_over_is_a_new_attempt(doctor, kind):
    found = doctor(log_of(kind), log_of(kind, [5.0, 4.0]))
    assert (found.train_records, found.train_loss) == (2, 4.0)


@pytest.mark.parametrize("kind", KINDS)
def test_nan_is_read_in_each_format(doctor, kind):
    assert ("error", "loss_nan") in problems(doctor(log_of(kind, [*LOSSES, math.nan, math.nan])))


def test_neox_leaves_out_a_loss_that_was_nan(doctor):
    assert ("error", "loss_nan") in problems(doctor(log_of("GPT-NeoX"), logs.neox(7, None, nans=1)))


def test_suffixes_and_units_become_ours(doctor):
    found = values(doctor(logs.nanotron(40, 2.5)))
    assert (found["tokens"], found["step_ms"], found["seconds_left"]) == (1.05e6, 1200, 72)
    assert values(doctor(logs.neox(1, 2.5)))["tflops_per_gpu"] == pytest.approx(0.9)


def test_quoted_numbers_count_and_the_closing_average_is_no_step(doctor):
    found = doctor(step_dict("1.5", "0.5", mean_token_accuracy="0.61"), step_dict("1.25", "1"), CLOSING)
    assert (found.train_records, found.train_loss, values(found)["mean_loss"]) == (2, 1.25, 7.25)
    assert values(found)["accuracy"] == 0.61


def test_trainings_bar_is_told_from_tokenizings_and_evaluations(doctor):
    tokenizing = bar(9000, 9000, title="Map: ") + "\n" + bar(5000, 5000) + "\n"
    first_evaluation = bar(7, 7) + "\n{'eval_loss': 3.5, 'eval_runtime': 1.0}\n"
    training = trainer(LOSSES, total=200, eval_loss=[None, 2.8, None, 2.4, None, 2.2])
    found = doctor(tokenizing, first_evaluation, training, bar(0, 7, 1), bar(3, 7, 1))
    assert (found.step, found.total_steps, values(found)["seconds_left"]) == (60, 200, 280)
    assert (found.train_records, found.eval_loss, problems(found)) == (6, 2.2, {("warning", "ended_early")})


def test_dicts_that_were_buffered_until_the_crash_take_no_step_from_the_bar(doctor):
    dicts = (step_dict(loss, index / 10) for index, loss in enumerate([*LOSSES, 9.0, 1.8], start=1))
    found = doctor(bar(0, 100), bar(85, 100), traceback(OUT_OF_MEMORY), *dicts)
    assert (found.train_records, found.step) == (8, 85) and ("error", "out_of_memory") in problems(found)
    assert "at epoch 0.7" in next(each.message for each in found.findings if each.code == "loss_spike")


CRASHED, FINISHED = trainer(LOSSES, 100) + traceback(OUT_OF_MEMORY), trainer(LOSSES) + CLOSING
ASIDE, IMPORT = traceback("requests.exceptions.ReadTimeout: no"), traceback("ImportError: no flash_attn")
ATTEMPTS = {
    "a crash, then a whole run": ([CRASHED, START, trainer([5.0, 4.0]), CLOSING], 2, set()),
    "a crash, then a resumed run": ([CRASHED, trainer([1.8] * 4, 100, first=7), CLOSING], 4, set()),
    "a whole run, then a crash": ([FINISHED, trainer([5.0, 4.0], 90), IMPORT], 2, {"traceback"}),
    "a whole run, then a failed import": ([FINISHED, IMPORT], 6, {"failed_start"}),
    "a whole run, then no memory": (
        [FINISHED, START, bar(0, 60), bar(3, 60), traceback(OUT_OF_MEMORY)],
        *(6, {"failed_start"}),
    ),
    "a crash, then a failed import": ([CRASHED, IMPORT], 6, {"out_of_memory", "failed_start"}),
    "a crash, and the bar's last drawing": ([CRASHED, bar(63, 100)], 6, {"out_of_memory"}),
    "a crash with no bar, and buffered dicts": ([IMPORT, log_of("Hugging Face Trainer")], 6, {"traceback"}),
    "no line is due for the last steps": ([logs.nanotron(81, 2.0), logs.nanotron(91, 1.9)], 2, set()),
    "only failed starts": ([START, IMPORT, START, traceback(OUT_OF_MEMORY)], 0, {"out_of_memory"}),
    "each rank's traceback, and the launcher's": (
        [CRASHED, traceback(OUT_OF_MEMORY, "[rank1]: "), traceback("torch.elastic.ChildFailedError: ")],
        *(6, {"out_of_memory"}),
    ),
    "a traceback that the run outlives": ([trainer(LOSSES, 70), ASIDE, bar(70, 70), CLOSING], 6, set()),
    "the best model, loaded at the end": ([trainer(LOSSES), "\n", START, CLOSING], 6, set()),
    "an error at the interpreter's exit": ([FINISHED, "Exception ignored in: <f>\n", IMPORT], 6, set()),
    "a kill by the kernel": (
        [trainer(LOSSES, 100), "run.sh: line 3: 411 Killed   python x.py\n"],
        6,
        {"killed"},
    ),
    "a kill on the bar's line": ([trainer(LOSSES, 100), bar(61, 100), "Killed\n"], 6, {"killed"}),
    "a kill by Slurm": (
        [
            trainer(LOSSES, 100),
            "slurmstepd: error: *** JOB 1 ON a CANCELLED AT 10:00 DUE TO TIME LIMIT ***\n",
        ],
        *(6, {"killed"}),
    ),
    "an exception with an odd name": ([trainer(LOSSES, 100), traceback("wandb.Boom: x")], 6, {"traceback"}),
    "text that only speaks of faults": (
        [trainer(LOSSES), "Sample: He was Killed in the war, out of memory.\n", CLOSING],
        *(6, set()),
    ),
}


@pytest.mark.parametrize("parts, records, codes", ATTEMPTS.values(), ids=ATTEMPTS)
def test_the_last_attempt_with_a_step_is_judged(doctor, parts, records, codes):
    found = doctor(*parts)
    assert (found.train_records, {code for _, code in problems(found)}) == (records, codes)


@pytest.mark.parametrize("indent", [None, 2])
def test_trainer_state(doctor, indent):
    history = [{"loss": 3 - step / 1e5, "learning_rate": 1e-4, "step": step} for step in range(1, 30_001)]
    history += [{"eval_loss": math.nan, "step": 30_000}, {"eval_wiki_loss": 2.5, "step": 30_000}]
    text = json.dumps({"global_step": 30_000, "log_history": history, "max_steps": 40_000}, indent=indent)
    found = doctor(text)
    assert (found.train_records, found.eval_records, found.train_loss, found.eval_loss) == (
        30_000,
        2,
        2.7,
        2.5,
    )
    assert problems(found) == {("warning", "val_loss_nan"), ("warning", "ended_early")}
    assert 14_000 < doctor(text[: len(text) // 2]).train_records < 16_000


@pytest.mark.parametrize(
    "content", [b"Dear diary,\n", b'{"loss": "none"}', random.Random(0).randbytes(10**5)]
)
def test_a_file_in_no_known_format_says_so(tmp_path, content):
    (tmp_path / "notes").write_bytes(content)
    with pytest.raises(BadInput, match="notes is in no known format"):
        read_log(tmp_path / "notes")


def test_an_empty_file_says_so(tmp_path):
    (tmp_path / "notes").touch()
    with pytest.raises(BadInput, match="notes is empty"):
        read_log(tmp_path / "notes")


@pytest.mark.parametrize("spell", [int, float, str])
def test_a_trainer_states_steps_in_any_spelling(doctor, spell):
    history = [{"loss": 3, "step": spell(10)}]
    found = doctor(json.dumps({"global_step": spell(15), "log_history": history, "max_steps": spell(40)}))
    assert (found.step, found.total_steps) == (15, 40)


def test_damaged_logs_raise_nothing_but_a_refusal(doctor):
    rng, whole = random.Random(0), "".join([*map(log_of, KINDS), CRASHED, FINISHED, IMPORT])
    pieces, counts = (
        ["nan", "-", "0", "1e999", "9" * 400, "\n", "|", "}", "{", "'step': nan, ", "-inf"],
        set(),
    )
    for _ in range(300):
        text = whole[: rng.randrange(200, len(whole))]
        for place in sorted(rng.sample(range(150, len(text)), 30), reverse=True):
            text = text[:place] + rng.choice(pieces) + text[place + rng.randrange(3) :]
        counts.add(doctor(text).train_records)
    assert len(counts) > 4


def test_a_long_log_is_thinned_but_keeps_its_spike_and_its_count(tmp_path):
    lines = (logs.neox(step, 9 if step == 12_346 else 3 - step / 1e5, 20_000) for step in range(1, 20_001))
    (tmp_path / "long.log").write_text("".join(lines))
    trail = read_log(tmp_path / "long.log")
    assert trail.train_records == 20_000 and len(trail.records) < MAX_EVEN
    assert "at step 12,346" in diagnose(trail).findings[0].message


def test_a_followed_log_waits_for_a_lines_end_and_starts_over_when_it_is_cut(tmp_path):
    path, line = tmp_path / "train.log", logs.nanotron(7, 1.85)
    path.write_text(log_of("nanotron") + line[:-30])
    follower = LogFollower(path)
    assert follower.look().train_records == 6
    with path.open("a") as file:
        file.write(line[-30:])
    assert (follower.look().latest["loss"], len(follower.lines)) == (1.85, 7)
    path.write_text(logs.neox(1, 9.0))
    assert (follower.look().format, follower.look().train_records) == ("GPT-NeoX", 1)
    follower.close()
