import math
import random
from dataclasses import replace
from itertools import product

import pytest

from raytrain.experiments.scaling import fit
from tests.experiments.test_verdicts import run

SIZES, BUDGETS = (1e6, 3e6, 1e7, 3e7, 1e8), (2e7, 6e7, 2e8, 6e8, 2e9)


def chinchilla(parameters, tokens):
    return 1.69 + 406.4 / parameters**0.34 + 410.7 / tokens**0.28


def ladder(places, noise=0.005, seed=0, law=chinchilla):
    rng = random.Random(seed)
    return [
        run(f"{n}x{d}", 0, law(n, d) * math.exp(rng.gauss(0, noise)), parameters=int(n), tokens=int(d))
        for n, d in places
    ]


def grid(side, **options):
    return ladder(product(SIZES[:side], BUDGETS[:side]), **options)


def coverage(side, noise, trials):
    """Of the ladders that got a fit: a new run with 4 times the largest size and budget, and alpha."""
    rng, target, hits = random.Random(-1), (int(4 * SIZES[side - 1]), int(4 * BUDGETS[side - 1])), []
    for seed in range(trials):
        fitted = fit(grid(side, noise=noise, seed=seed), target)
        actual = chinchilla(*target) * math.exp(rng.gauss(0, noise))
        if fitted.law:
            loss, alpha = fitted.prediction.loss, fitted.law.alpha
            hits.append((loss.low < actual < loss.high, alpha.low < 0.34 < alpha.high))
    return len(hits), *(sum(column) / len(hits) for column in zip(*hits, strict=True))


def test_exact_points_give_the_law_and_its_best_size():
    fitted = fit(grid(3, noise=0), compute=1e16)
    found = [getattr(fitted.law, name).value for name in ("E", "A", "alpha", "B", "beta")]
    assert found == pytest.approx([1.69, 406.4, 0.34, 410.7, 0.28], rel=1e-3)
    best = min((1e5 * 1.01**n for n in range(900)), key=lambda size: chinchilla(size, 1e16 / 6 / size))
    assert fitted.optimum.parameters.value == pytest.approx(best, rel=0.01)
    assert 6 * fitted.optimum.parameters.value * fitted.optimum.tokens.value == pytest.approx(1e16)


@pytest.mark.parametrize("seed", range(3))
def test_noisy_points_give_the_exponents(seed):
    law = fit(grid(5, seed=seed)).law
    assert (law.alpha.value, law.beta.value) == pytest.approx((0.34, 0.28), abs=0.03)


def test_a_real_ladder_predicts_its_held_out_run():
    """As `benchmarks.recipes` measured them."""
    losses = {
        295_200: (5.4138, 5.1231, 4.8402, 4.6477),
        448_944: (5.3320, 5.0214, 4.7241, 4.5168),
        631_232: (5.2864, 4.9479, 4.6433, 4.4439),
        1_008_224: (5.2269, 4.8846, 4.5841, 4.3499),
    }
    budgets = (125_440, 250_880, 500_736, 1_001_472)
    trials = ladder(product(losses, budgets), noise=0, law=lambda n, d: losses[n][budgets.index(d)])
    loss = fit(trials, (1_946_560, 2_000_896)).prediction.loss
    assert loss.low < 4.065 < loss.high and loss.value == pytest.approx(4.065, rel=0.03)


@pytest.mark.long
def test_nine_points_give_honest_intervals():
    fits, of_predictions, of_alpha = coverage(3, 0.005, trials=40)
    assert fits == 40 and of_predictions >= 0.95 and of_alpha >= 0.85


def test_one_bad_run_is_named_and_does_not_drag_the_fit():
    trials = grid(5)
    trials[-1] = replace(trials[-1], val_loss=1.3 * trials[-1].val_loss)
    fitted = fit(trials)
    assert fitted.law.alpha.value == pytest.approx(0.34, abs=0.03) and trials[-1].id in fitted.notes[0]


def test_only_the_best_finished_setting_of_each_point_counts_and_the_answer_repeats():
    trials = grid(3)
    worse = [replace(each, settings={"other": each.id}, val_loss=20.0) for each in trials]
    unfinished = replace(trials[0], is_complete=False, tokens=5)
    fitted = fit([*worse, unfinished, *trials])
    assert fitted.law == fit(trials).law and "Left out 1 run" in fitted.notes[0]


def test_a_ladder_that_bends_away_from_the_law_is_told_so():
    fitted = fit(grid(4, noise=0.001, law=lambda n, d: max(chinchilla(n, d), chinchilla(1e7, 3e8))))
    assert "off the largest run" in fitted.notes[-1]


def test_a_far_prediction_is_wider_and_comes_with_a_warning():
    near, far = (fit(grid(4), (int(3e7 * reach), int(6e8 * reach))) for reach in (2, 100))
    widths = [each.prediction.loss.high - each.prediction.loss.low for each in (near, far)]
    assert widths[0] < widths[1] and not near.notes and "100 times beyond" in far.notes[0]


@pytest.mark.parametrize(
    ("trials", "reason"),
    [
        ([], "have 0, 0 and 0"),
        (ladder(product(SIZES[:2], BUDGETS)), "have 2, 5 and 10"),
        (ladder(product(SIZES, (1e6, 1.01e6, 1.02e6))), "have 5, 1 and 15"),
        (ladder((1e6 * 2**n, 2e7 * 2**n) for n in range(8)), "move together"),
        (grid(4, law=lambda n, d: chinchilla(1e6, d)), "does not fall with size"),
        (grid(4, law=lambda n, d: chinchilla(n, 1e17 / d)), "does not fall with tokens"),
        (grid(3, law=lambda n, d: 3, noise=0), "does not fall"),
        (grid(5, noise=0.15), "could be anything"),
        ([*grid(3), run(1, 0, 3, validation="other")], "different validation data"),
    ],
)
def test_points_that_cannot_support_a_fit_get_none(trials, reason):
    fitted = fit(trials, (10**9, 10**10), 1e18)
    assert reason in fitted.refusal and fitted.law is fitted.prediction is fitted.optimum is None


def test_the_interval_holds_a_run_of_a_ladder_that_flattens_sooner_than_the_law():
    def flattening(parameters, tokens):
        return chinchilla(parameters, tokens) * (1 + 0.004 * math.log(parameters * tokens / 2e13) ** 2)

    loss = fit(grid(4, noise=0.001, law=flattening), target := (int(6e7), int(1.2e9))).prediction.loss
    assert 1.01 * loss.value < flattening(*target) < loss.high
