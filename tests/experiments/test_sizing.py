"""The size that `raytrain train` chooses."""

import pytest

from raytrain.experiments.sizing import choose, sizes_of
from raytrain.spec import cost


def sizes_at(flops, largest_width=9999):
    def speed_of(spec):
        fits = spec.model.hidden <= largest_width
        return spec.tokens_per_step * flops / cost.flops_per_step(spec) if fits else None

    return sizes_of(["unread"], 300, speed_of)


@pytest.mark.parametrize(("flops", "seconds"), [(6e10, 60), (6e10, 3600), (5e13, 300), (5e13, 36000)])
def test_with_text_to_spare_it_takes_all_the_time_and_about_ten_tokens_for_each_weight(flops, seconds):
    choice = choose(sizes_at(flops), seconds, text_tokens=10**12)
    assert choice.seconds == seconds
    assert 4 < choice.tokens / choice.size.weights < 25


def test_a_short_text_is_not_repeated_to_no_use():
    choice = choose(sizes_at(6e10), 36000, text_tokens=300_000)
    assert choice.tokens == pytest.approx(4 * 300_000, rel=0.02)
    assert choice.size.weights <= 600_000
    assert choice.seconds < 600


def test_it_takes_no_model_that_does_not_fit():
    assert choose(sizes_at(5e13, largest_width=256), 36000, text_tokens=10**12).size.hidden == 256
