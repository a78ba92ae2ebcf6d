import random
from dataclasses import replace

import pytest
from scipy import stats

from raytrain.experiments.comparing import compare
from raytrain.experiments.runs import ComparedRun, PinnedData, ScoringSettings
from raytrain.experiments.settings import settled
from raytrain.types.lifecycle import State


def run(lr, seed, loss, **changes):
    trial = ComparedRun(
        id=f"{lr}-{seed}",
        name="tiny",
        state=State.SUCCEEDED,
        seed=(seed, seed),
        settings={"lr": lr, "same": 1},
        overrides={},
        is_complete=True,
        has_diverged=False,
        val_loss=loss,
        val_bpb=loss and loss / 2,
        validation="text",
        tokenizer="bytes",
        parameters=1,
        non_embedding_parameters=1,
        tokens=1,
        flops=1,
        seconds=1,
        gpu_hours=0,
    )
    return replace(trial, **changes)


def runs(lr, losses, first_seed=0, **changes):
    return [run(lr, seed, loss, **changes) for seed, loss in enumerate(losses, first_seed)]


def compared(trials, **options):
    return compare(trials, lambda _: [], **options)


def share_called_different(settings, seeds, is_paired, effect=0.0, trials=600):
    """Each run has noise of 0.01, and each seed adds as much luck to all its runs."""
    rng, called = random.Random(0), 0
    for _ in range(trials):
        luck = [rng.gauss(0, 0.01) for _ in range(settings * seeds)]
        runs = [
            run(lr, seed, 3 - effect * (lr == 0) + luck[seed] + rng.gauss(0, 0.01))
            for lr in range(settings)
            for seed in (range(seeds) if is_paired else range(lr * seeds, (lr + 1) * seeds))
        ]
        comparison = compared(runs)
        if effect:
            called += (comparison.verdict.kind, comparison.verdict.best) == ("better", "lr=0")
        else:
            called += any(row.gap.is_real for row in comparison.rows[1:])
    return called / trials


@pytest.mark.parametrize("is_paired", [True, False])
def test_two_identical_settings_are_called_different_one_time_in_twenty(is_paired):
    assert 0.03 < share_called_different(2, 5, is_paired, trials=1500) < 0.065


@pytest.mark.parametrize("is_paired", [True, False])
def test_picking_the_best_of_many_does_not_raise_the_error_rate(is_paired):
    assert share_called_different(8, 3, is_paired, trials=400) < 0.05


def test_a_real_effect_is_found_and_more_often_with_shared_seeds():
    paired, apart = (share_called_different(2, 5, each, effect=0.03, trials=300) for each in (True, False))
    assert paired > 0.9 and paired > apart > 0.7


def test_the_intervals_are_scipys():
    low, high = [3.0, 3.2, 3.1, 3.05], [3.3, 3.45, 3.5, 3.31]
    for first_seed, method, test in (
        (0, "paired", stats.ttest_rel(high, low)),
        (10, "welch", stats.ttest_ind(high, low, equal_var=False)),
    ):
        gap = compared(runs(2, high, first_seed) + runs(1, low)).rows[1].gap
        assert gap.method == method and (gap.low, gap.high) == pytest.approx(test.confidence_interval())


DIVERGED = {"state": State.FAILED, "is_complete": False, "has_diverged": True}
HALVED = {"state": State.STOPPED, "is_complete": False}


@pytest.mark.parametrize(
    ("trials", "kind", "best"),
    [
        pytest.param(runs(1, [3]) + runs(2, [4, 4.1]), "one_seed", "lr=1", id="one seed"),
        pytest.param(runs(1, [3]) + runs(1, [3.01]) + runs(2, [4, 4.1]), "one_seed", "lr=1", id="a repeat"),
        pytest.param(runs(1, [3, 3]) + runs(2, [4, 4]), "one_seed", "lr=1", id="seeds change nothing"),
        pytest.param(runs(1, [3, 4]) + runs(2, [3, 4]), "within_noise", "lr=1", id="the same scores"),
        pytest.param(runs(1, [3.5, 4.5]) + runs(2, [3, 4]), "better", "lr=2", id="a constant gap"),
        pytest.param(runs(1, [1, 1.1], **HALVED) + runs(2, [3]), "no_contest", "lr=2", id="halved away"),
        pytest.param(
            [run(1, 0, 1), run(1, 1, 1, **DIVERGED), run(2, 0, 3), run(3, 0, 4)],
            *("one_seed", "lr=2"),
            id="one seed diverged",
        ),
        pytest.param(runs(1, [None]) + runs(2, [None]), "no_contest", None, id="never validated"),
        pytest.param(runs(1, [3]) + runs(2, [4], validation="other"), "refused", None, id="other data"),
        pytest.param(
            runs(1, [3]) + runs(2, [4], tokenizer="bpe", val_bpb=1), "one_seed", "lr=2", id="bits per byte"
        ),
    ],
)
def test_verdict(trials, kind, best):
    verdict = compared(trials).verdict
    assert (verdict.kind, verdict.best) == (kind, best)


def test_the_best_is_not_called_better_while_a_noisy_rival_may_match_it():
    trials = runs(1, [3, 3.01, 3.02]) + runs(2, [3.2, 3.211, 3.219]) + runs(3, [2.5, 3.5, 4.5])
    verdict = compared(trials).verdict
    assert (
        verdict.kind == "within_noise" and "leads lr=3" in verdict.message and "1 of the 2" in verdict.message
    )


def test_settings_that_follow_from_an_override_or_a_preset_are_not_shown():
    trials = [
        run(
            n,
            0,
            n,
            settings={"model.preset": name, "model.layers": n, "lr": n},
            overrides={"model.preset": name},
        )
        for n, name in ((4, "nano"), (6, "micro"))
    ]
    assert compared(trials, is_one_sweep=True).keys == ["model.preset"]
    assert compared(trials).keys == ["model.preset", "lr"]


def test_curves_are_means_over_seeds_of_the_first_rows_and_a_blow_up_does_not_set_the_axis():
    trials = runs(0, [1, 2]) + [run(lr, 0, lr + 1) for lr in range(1, 12)]
    losses = {each.id: each.val_loss for each in trials} | {"7-0": 1e9}
    (overlay,) = compare(trials, lambda run_id: [{"tokens": 5, "loss": losses[run_id]}]).overlays
    assert len(overlay.lines) == 8 and overlay.lines[0].points == [(5, 1.5)] and overlay.ceiling < 10


CANCELLED = {"state": State.CANCELLED, "is_complete": False}
ONLY_RANKED = "Only lr=1 can be ranked, so there is nothing to hold it against."


@pytest.mark.parametrize(
    ("trials", "message"),
    [
        pytest.param(
            runs(1, [3]) + runs(2, [2], **CANCELLED),
            "Only lr=1 reached its end, so there is nothing to hold it against. "
            "lr=2 has not reached its last step (cancelled).",
            id="the other was cancelled",
        ),
        pytest.param(
            runs(1, [3]) + runs(2, [None]),
            f"{ONLY_RANKED} lr=2 ended with no validation loss.",
            id="the other ended without a score",
        ),
        pytest.param(
            runs(1, [3, 3.1]) + runs(2, [None], is_validated=True),
            f"{ONLY_RANKED} lr=2 ended with no finite validation loss.",
            id="the other ended with NaN",
        ),
        pytest.param(
            runs(1, [3]) + runs(2, [2], **HALVED, tokens=64),
            f"{ONLY_RANKED} lr=2 was stopped before its last step, after 64 tokens.",
            id="the other met its time limit",
        ),
        pytest.param(
            [run(1, 0, 3), run(2, 0, 2), run(2, 1, 2, **DIVERGED)],
            f"{ONLY_RANKED} 1 of the 2 runs of lr=2 diverged.",
            id="one seed of the other diverged",
        ),
        pytest.param(
            [run(1, 0, 3), run(1, 1, 3, **CANCELLED), run(2, 0, 2, **CANCELLED)],
            f"{ONLY_RANKED} lr=2 has not reached its last step (cancelled).",
            id="one of its own seeds is unfinished",
        ),
        pytest.param(
            runs(1, [None]),
            "No row can be ranked. tiny ended with no validation loss.",
            id="none has a score",
        ),
    ],
)
def test_a_verdict_without_a_contest_says_what_became_of_each_row(trials, message):
    assert compared(trials).verdict.message == message


def test_unequal_lengths_are_said_between_rows_and_within_one():
    between = compared(runs(1, [3], tokens=2000, steps=20) + runs(2, [4], tokens=1000, steps=10))
    assert between.verdict.message.endswith("unequal length: 2,000 tokens for lr=1; 1,000 tokens for lr=2.")
    within = compared([run(1, 0, 3, tokens=2000, steps=20), run(1, 1, 4, tokens=1000, steps=10)])
    assert within.verdict.message.endswith("unequal length: 1,000 to 2,000 tokens.")
    assert (within.rows[0].min_tokens, within.rows[0].tokens) == (1000, 2000)


def test_one_budget_in_two_batch_sizes_is_one_length():
    trials = runs(1, [3], tokens=977 * 1024, steps=977) + runs(2, [4], tokens=245 * 4096, steps=245)
    assert "unequal" not in compared(trials).verdict.message


def test_losses_of_two_tokenizers_without_bits_per_byte_are_shown_and_not_ranked():
    comparison = compared(runs(1, [3]) + runs(2, [2], tokenizer=None, val_bpb=None))
    assert [row.score for row in comparison.rows] == [3, 2]
    assert "tokenized data has no bits per byte" in comparison.verdict.message


def read_by(version):
    source = PinnedData(
        key="data.sources.0", use="training", location="a.txt", hash="1", identity="1", preparation=version
    )
    return {"data": (source,)}


@pytest.mark.parametrize(
    ("ours", "theirs", "cause"),
    [
        (read_by(2), read_by(3), "different versions of the rules that prepare data, 2 in 1-0 and 3 in 1-1"),
        (
            {"scoring": ScoringSettings(packed_length={"validation": 64})},
            {"scoring": ScoringSettings(packed_length={"validation": 128})},
            "packed to train.seq_len, which is 64 in 1-0 and 128 in 1-1",
        ),
        (read_by(3), read_by(3), "their files do not show why"),
    ],
)
def test_two_held_out_sets_are_two_rows_though_files_and_settings_are_equal(ours, theirs, cause):
    comparison = compared(settled([run(1, 0, 3, **ours), run(1, 1, 5, validation="other", **theirs)]))
    assert [row.score for row in comparison.rows] == [3, 5]
    assert comparison.verdict.kind == "refused"
    assert cause in comparison.verdict.message


def test_timed_runs_are_equally_long_only_on_the_same_hardware():
    fast = runs(1, [3], tokens=2000, steps=20, time_in_steps="60 s on 2 cores")
    slow = runs(2, [4], tokens=1000, steps=10, time_in_steps="60 s on 2 cores")
    assert compared(fast + slow).verdict.message.endswith("The runs had equal time: 60 s on 2 cores.")
    elsewhere = [replace(slow[0], time_in_steps="60 s on 1 core")]
    told = compared(fast + elsewhere).verdict.message
    assert told.endswith("unequal length: 60 s on 2 cores for lr=1; 60 s on 1 core for lr=2.")


def test_the_curve_of_timed_seeds_is_that_of_the_middle_one():
    seeds = [
        run(1, seed, 3, tokens=tokens, time_in_steps="60 s") for seed, tokens in enumerate([900, 500, 700])
    ]
    asked = []
    compare(seeds, lambda run_id: asked.append(run_id) or [])
    assert asked == ["1-2"]
