"""The imported schedules against the source trainers' formulas, which are written out again here."""

from pathlib import Path

import numpy as np
import pytest
import yaml

from raytrain.importers import import_configs
from raytrain.training.optim.schedules import learning_rate

SHARED = Path(__file__).parents[3] / "shared/data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="needs ../shared/data")


def neox_rates(steps, peak, floor, share, style, end):
    done, warmup = np.arange(steps), share * end
    progress = (done - warmup) / (end - warmup)
    decayed = {
        "cosine": floor + (peak - floor) * np.cos(progress * np.pi / 2) ** 2,
        "linear": peak * (1 - progress),
        "constant": np.full(steps, peak),
    }[style]
    rising = (done <= warmup) & (warmup > 0)
    return np.where(rising, peak * done / (warmup or 1), np.maximum(decayed, floor))


def nanotron_rates(steps, settings):
    done, peak, warmup = np.arange(steps), settings["learning_rate"], settings["lr_warmup_steps"]
    floor = settings.get("min_decay_lr", peak)
    start = settings.get("lr_decay_starting_step") or warmup
    progress = np.clip((done - start) / (settings.get("lr_decay_steps") or steps - warmup), 0, 1)
    fallen = {"cosine": np.sin(progress * np.pi / 2) ** 2, "linear": progress, "1-sqrt": progress**0.5}
    rising = peak if settings.get("lr_warmup_style") == "constant" else peak * done / warmup
    return np.where(done <= warmup, rising, peak - (peak - floor) * fallen[settings["lr_decay_style"]])


def largest_error(spec, expected):
    rates = np.fromiter((learning_rate(spec, done + 1) for done in range(spec.train.steps)), float)
    return np.abs(rates - expected).max() / spec.optimizer.lr


@pytest.mark.parametrize(
    ("style", "floor", "share", "end"),
    [
        ("cosine", 1e-4, 0.1, 200),
        ("cosine", 1e-4, 0, 500),
        ("linear", 3e-4, 0.05, 200),
        ("linear", 3e-4, 0.1, 120),
        ("linear", 0, 0.01, 400),
        ("constant", 1e-4, 0.1, 100),
    ],
)
def test_rates_are_those_of_gpt_neox(neox, style, floor, share, end):
    spec = neox(lr_decay_style=style, min_lr=floor, warmup=share, lr_decay_iters=end).spec
    assert largest_error(spec, neox_rates(200, 0.001, floor, share, style, end)) < 1e-12


def test_where_gpt_neox_rates_cannot_be_followed_the_report_says_so(neox, lost):
    assert "rises again" in lost(neox(lr_decay_style="cosine", lr_decay_iters=100))["lr_decay_iters"]
    assert "2.6 steps is rounded to 3" in neox(warmup=0.013).report


@pytest.mark.parametrize("style", ["cosine", "linear", "1-sqrt"])
@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"lr_decay_steps": 40},
        {"lr_decay_steps": 200},
        {"lr_decay_starting_step": 150},
        {"lr_decay_starting_step": 150, "lr_decay_steps": 30},
        {"lr_decay_starting_step": 5},
        {"lr_warmup_style": "constant"},
    ],
)
def test_rates_are_those_of_nanotron(nanotron, style, changes):
    settings = {"learning_rate": 0.002, "min_decay_lr": 1e-4, "lr_warmup_steps": 10, "lr_decay_style": style}
    spec = nanotron({"optimizer.learning_rate_scheduler": settings | changes}).spec
    assert largest_error(spec, nanotron_rates(200, settings | changes)) < 1e-12


@needs_shared
@pytest.mark.parametrize(
    ("name", "steps", "peak"), [("pause-run-command.txt", 143_000, 2.5e-4), ("neox-125M.yml", 320_000, 6e-4)]
)
def test_real_gpt_neox_recipes_match_at_every_step(name, steps, peak):
    spec = import_configs([SHARED / "neox" / name]).spec
    assert largest_error(spec, neox_rates(steps, peak, peak / 10, 0.01, "cosine", steps)) < 1e-12


@needs_shared
@pytest.mark.parametrize("name", ["brrr_1b_starcoder", "smollm1_135M", "nanoset_3_stages", "tiny_llama"])
def test_real_nanotron_recipes_match_at_every_step(name):
    path = SHARED / f"nanotron/{name}.yaml"
    given = yaml.safe_load(path.read_text())
    optimizer = given["optimizer"]
    settings = optimizer | (optimizer.get("learning_rate_scheduler") or given["learning_rate_scheduler"])
    expected = nanotron_rates(given["tokens"]["train_steps"], settings)
    assert largest_error(import_configs([path]).spec, expected) < 1e-12
