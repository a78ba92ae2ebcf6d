"""nanoGPT, nanochat, torchtitan and llm.c; and logs that explode, or end badly."""

import pytest

from tests.support.logs import CLOSING, trainer

LOSSES = [round(1 + 3 * 0.9**step, 4) for step in range(20)]
TITAN = "[rank{rank}]:[titan] 2026-01-05 10:00:00,000 - root - INFO - "
# What comes first, a step, a validation, and the number of the first step.
FORMS = {
    "nanoGPT": (
        "Overriding: max_iters = 20\ntokens per iteration will be: 16,384\n",
        "iter {n}: loss {loss:.4f}, time 250.00ms, mfu 12.50%\n",
        "step 20: train loss 1.4000, val loss 1.5000\n",
        1,
    ),
    "nanochat": (
        "",
        "step {n:05}/00020 (5.00%) | loss: {loss:.6f} | lrm: 1.00 | dt: 250.00ms | "
        "tok/sec: 1,024 | bf16_mfu: 12.50 | epoch: 1\n",
        "Step 00020 | Validation bpb: 1.500000\n",
        0,
    ),
    "torchtitan": (
        TITAN + "Trainer is initialized with local batch size 8, total steps 20 (warmup 2)\n",
        "".join(
            TITAN.format(rank=rank) + "\x1b[31mstep: {n:2}  \x1b[32mloss: {loss:8.5f}  grad_norm:  0.8319  "
            "memory:  9.46GiB(64.99%)  tps: 7,282  tflops: 0.52  mfu: 12.50%\x1b[39m\n"
            for rank in (0, 1)
        ),
        TITAN + "validate step: 20  loss:  1.5000  memory:  9.46GiB(64.99%)  tps: 9,000\n",
        1,
    ),
    "llm.c": (
        "val loss 10.900000\n",
        "step {n:4}/20 | loss {loss:.6f} (+nanz)| norm 0.8319 (-0.20z)| lr 6.00e-04 | "
        "250.00 ms | 12.5% bf16 MFU | 1024 tok/s\n",
        "val loss 1.500000\n",
        1,
    ),
}


def codes(diagnosis):
    return {each.code for each in diagnosis.findings if each.severity != "info"}


@pytest.mark.parametrize("name", FORMS)
def test_each_trainers_log_is_read(doctor, name):
    head, step, validation, first = FORMS[name]
    lines = [step.format(n=n, loss=loss) for n, loss in enumerate(LOSSES, start=first)]
    found = doctor(head, *lines, validation)
    readings = {each.metric: each.value for each in found.readings}
    assert (found.format, found.train_records, found.train_loss) == (name, 20, LOSSES[-1])
    assert found.headline == "Finished at step 20, loss 1.405: nothing wrong found."
    assert (readings["mfu"], readings.get("val_bpb", found.eval_loss)) == (0.125, 1.5)
    cut = doctor(head, *lines[:10], lines[10][: lines[10].index(f"{LOSSES[10]:.2f}"[:3]) + 3])
    assert (codes(cut), cut.train_loss) == ({"ended_early"}, LOSSES[9])
    assert "loss_nan" in codes(doctor(head, *lines[:10], step.format(n=first + 10, loss=float("nan"))))


@pytest.mark.parametrize("repeats", [1, 2, 5, 40])
@pytest.mark.parametrize(
    ("losses", "code"),
    [
        ([5.6, 49, 174, 244, 63, 9.5], "loss_rising"),
        ([5.6, 244], "loss_rising"),
        ([5.6, 174, 9, 3], "loss_spike"),
    ],
)
def test_an_explosion_is_named_however_often_it_is_logged(doctor, losses, code, repeats):
    found = doctor(
        trainer([loss * (1.5 if n % 2 else 1) for loss in losses for n in range(repeats)]), CLOSING
    )
    assert codes(found) == {code} and "exploded from 5.6" in found.findings[0].message


@pytest.mark.parametrize(
    ("ending", "code"),
    [
        ("[INFO] [launch.py:328:sigkill_handler] Main process received SIGINT, exiting\n", "killed"),
        ("W0105 api.py:857] Sending process 77 closing signal SIGTERM\n", "killed"),
        ("mpirun noticed that process rank 0 exited on signal 9 (Killed).\n", "killed"),
        ("srun: error: node3: task 0: Exited with exit code 137\n", "killed"),
        ("Fatal Python error: Segmentation fault\n", "killed"),
        ('Traceback (most recent call last):\n  File "train.py", line 9, in <module>\n', "traceback"),
        ("Traceback (most recent call last):\nboto.Refused: no", "traceback"),
        ('Traceback (most recent call last):\n  File "train.py", line 9\nKilled\n', "killed"),
    ],
)
@pytest.mark.parametrize("closing", ["", CLOSING], ids=["open", "finished"])
def test_a_log_that_ends_badly_is_never_fine(doctor, ending, code, closing):
    found = doctor(trainer(LOSSES), closing, ending)
    assert code in codes(found) and "nothing wrong" not in found.headline


def test_a_word_about_signals_is_no_kill(doctor):
    assert not codes(doctor("installed a handler for SIGTERM\nexit code 0\n", trainer(LOSSES), CLOSING))
