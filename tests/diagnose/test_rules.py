"""Each finding, and silence for healthy runs."""

import math
import random

import pytest

from tests.support import logs
from tests.support.logs import CLOSING, trainer

STEPS = range(40)
FALLING = [round(1 + 3 * 0.9**step, 4) for step in STEPS]
NAN = math.nan


def codes(diagnosis, *severities):
    return {each.code for each in diagnosis.findings if each.severity in (severities or ("warning", "error"))}


CURVES = {
    "loss_flat": ([2.3 + 0.01 * (step % 3) for step in STEPS], {}),
    "loss_rising": ([*FALLING[:25], *(1.25 + 0.04 * step for step in range(15))], {}),
    "loss_spike": ([*FALLING[:25], 4.0, *FALLING[26:]], {}),
    "loss_nan": ([*FALLING[:25], NAN, *FALLING[26:]], {}),
    "loss_zero": ([*FALLING[:36], 0.0, 0.0, 0.0, 0.0], {}),
    "accuracy_flat": (FALLING, {"mean_token_accuracy": [0.31] * 40}),
    "gradients_exploding": (FALLING, {"grad_norm": [1.0] * 25 + [2.0**step for step in range(15)]}),
    "gradients_vanishing": (FALLING, {"grad_norm": [0.5**step for step in STEPS]}),
    "overfitting": (FALLING, {"eval_loss": [2 + abs(step - 15) / 50 for step in STEPS]}),
    "validation_gap": (FALLING, {"eval_loss": [loss + 1 for loss in FALLING]}),
}


@pytest.mark.parametrize("code", CURVES)
def test_a_curve_gets_its_warning_and_no_other(doctor, code):
    losses, columns = CURVES[code]
    found = doctor(trainer(losses, **columns), CLOSING)
    assert (codes(found, "warning"), codes(found, "error")) == ({code}, set())


def test_a_finding_names_its_numbers_and_its_step(doctor):
    (finding, *_) = doctor(trainer(FALLING, **CURVES["overfitting"][1]), CLOSING).findings
    assert finding.message.startswith("Validation loss rose from 2 to 2.48 since step 160 while training")


def test_a_loss_far_above_its_start_is_an_error(doctor):
    assert codes(doctor(trainer([4 * 1.05**step for step in STEPS]), CLOSING), "error") == {"loss_rising"}


def test_an_overflow_in_the_first_steps_is_harmless_and_one_that_lasts_is_an_error(doctor):
    assert not codes(doctor(trainer(FALLING, grad_norm=[math.inf, NAN, *[1.0] * 38]), CLOSING))
    assert codes(doctor(trainer(FALLING, grad_norm=[*[1.0] * 37, NAN, NAN, NAN]), CLOSING)) == {
        "grad_norm_nan"
    }


@pytest.mark.parametrize("noise", [0.01, 0.1, 0.3])
def test_healthy_runs_get_no_error_and_hardly_a_warning(doctor, noise):
    rng, warned = random.Random(0), 0
    for _ in range(40):
        count = rng.choice([8, 30, 200])
        losses = [(0.8 + 2 * 0.02 ** (step / count)) * rng.lognormvariate(0, noise) for step in range(count)]
        found = doctor(trainer(losses, grad_norm=[rng.lognormvariate(0, 0.5) for _ in losses]), CLOSING)
        assert not codes(found, "error")
        warned += bool(codes(found))
    assert warned <= 4


def test_a_grpo_loss_is_no_cross_entropy(doctor):
    found = doctor(trainer([0.0] * 10 + [0.4, 0.9] * 5, reward=[step / 20 for step in range(20)]), CLOSING)
    assert [each.code for each in found.findings] == ["not_cross_entropy"]
    assert "reward, which went from 0.05 to 0.9" in found.findings[0].message
    assert {(each.metric, each.unit) for each in found.readings} >= {("loss", "")}
    assert "perplexity" not in {each.metric for each in found.readings}


@pytest.mark.parametrize("waited, is_found", [(5, False), (300, True)])
def test_waiting_on_data(doctor, waited, is_found):
    timers = f"[Rank 0] rank=0 time (ms) | batch_input: {waited}.00 | forward_microstep: 50.00\n"
    found = doctor(*(timers + logs.neox(step + 1, FALLING[step], 40) for step in STEPS))
    assert codes(found) == ({"waiting_on_data"} if is_found else set())


@pytest.mark.parametrize(
    "line, is_found",
    [
        ("UserWarning: packing is on, yet the attention is no Flash Attention variant", True),
        ("Config(packing=True, attn_implementation='flash_attention_2')", False),
        ("Unpacking flash_attn wheel", False),
    ],
)
def test_packing_without_flash_attention(doctor, line, is_found):
    assert bool(codes(doctor(line, "\n", trainer(FALLING), CLOSING))) == is_found


def test_a_throttle_says_what_it_does_to_the_time_left(doctor):
    found = doctor("cpu_throttle overridden: percent=50 nice=10\n", trainer(FALLING, total=2200))
    (message,) = [each.message for each in found.findings if each.code == "cpu_throttle"]
    assert "2 times as long: 1h 00m is left, instead of about 30m 00s" in message
