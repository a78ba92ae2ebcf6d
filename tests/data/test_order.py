"""Properties of the order of samples, and of mixtures."""

import itertools
import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.data.loading.mixture import Mixture
from raytrain.data.loading.order import SourceOrder, permute
from tests.support.local_cache import LocalCache
from tests.support.samples import tiny_spec, write_corpus

weights = st.lists(st.floats(0.0002, 86.94), min_size=1, max_size=130)


def sources_of(mixture, low, high):
    sources = np.full(high - low, -1)
    for draw in mixture.draws(low, high):
        sources[draw.rows] = draw.source
    return sources


@given(size=st.integers(1, 3000), seed=st.integers(0, 2**40))
def test_the_shuffle_is_a_bijection(size, seed):
    assert sorted(permute(np.arange(size), size, seed)) == list(range(size))


@given(
    samples=st.integers(1, 700),
    seq_len=st.integers(1, 9),
    window=st.none() | st.integers(1, 400),
    seed=st.integers(0, 99),
)
def test_every_sample_comes_once_in_each_epoch(samples, seq_len, window, seed):
    order = SourceOrder(seed, 0, seq_len, window)
    epochs = order.samples(0, 3 * samples, lambda _: samples * seq_len + 1).reshape(3, samples).tolist()
    assert all(sorted(epoch) == list(range(samples)) for epoch in epochs)
    assert samples < 20 or epochs[0] != epochs[1] != epochs[2]


@given(
    samples=st.integers(1, 700),
    window=st.integers(1, 400),
    first=st.integers(0, 1500),
    count=st.integers(1, 200),
)
def test_the_order_does_not_depend_on_how_much_is_cached_or_where_it_is_entered(
    samples, window, first, count
):
    order, tokens = SourceOrder(1, 0, 4, window), samples * 4 + 1
    whole = order.samples(0, first + count, lambda _: tokens)
    assert order.samples(first, count, lambda wanted: min(wanted, tokens)).tolist() == whole[first:].tolist()


def test_the_order_of_version_1_never_changes():
    assert SourceOrder(0, 0, 4, 40).samples(8, 6, lambda _: 49).tolist() == [5, 0, 11, 10, 2, 0]
    assert sources_of(Mixture([(0, [3, 1, 2])]), 0, 8).tolist() == [2, 0, 1, 0, 2, 0, 2, 0]


@given(weights)
def test_over_every_prefix_each_source_is_within_two_samples_of_its_share(weights):
    mixture, length = Mixture([(0, weights)]), 3000
    counts = np.cumsum(sources_of(mixture, 0, length)[:, None] == np.arange(len(weights)), axis=0)
    assert np.abs(counts - np.outer(np.arange(1, length + 1), weights) / sum(weights)).max() < 2
    assert counts[-1].tolist() == mixture.counts(length) and counts[-1].sum() == length


@given(weights, st.integers(0, 10**10))
def test_a_far_stretch_needs_no_history_and_skips_no_sample(weights, low):
    mixture = Mixture([(0, weights)])
    before, after = mixture.counts(low), mixture.counts(low + 500)
    assert np.abs(np.array(before) - low * np.array(weights) / sum(weights)).max() < 3
    drawn = {draw.source: (draw.first, draw.first + len(draw.rows)) for draw in mixture.draws(low, low + 500)}
    assert drawn == {n: ends for n, ends in enumerate(zip(before, after, strict=True)) if ends[0] < ends[1]}


def test_memory_does_not_grow_with_the_corpus_or_the_step():
    tracemalloc.start()
    SourceOrder(0, 0, 1, None).samples(10**13, 1000, lambda _: 10**12)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 10**6


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    sources = [{"path": str(write_corpus(folder / f"{n}.txt", 20 * n, n)), "weight": n} for n in (1, 2, 7)]
    cache = LocalCache(folder)
    pinned = cache.build(tiny_spec(*sources, overrides=["train.steps=400", "train.batch_size=7"]))
    return cache, pinned, cache.batches(pinned)


@given(workers=st.integers(1, 3), first=st.integers(1, 390))
def test_any_number_of_workers_from_any_step_share_the_same_global_batches(mixed, workers, first):
    cache, pinned, whole = mixed
    feeds = [cache.loader(pinned, rank, workers) for rank in range(workers)]
    for step in range(first, first + 10):
        assert np.array_equal(np.concatenate([feed.batch(step) for feed in feeds]), whole[step - 1])


@pytest.fixture
def letters(tmp_path):
    for letter, size in (("a", 3000), ("b", 1000)):
        (tmp_path / letter).write_text(letter * size)
    return tmp_path / "a", tmp_path / "b"


def letter_counts(batches):
    return [int((batches[..., 0] == ord(letter)).sum()) for letter in "ab"]


def test_without_weights_sources_count_by_their_size(cache, letters):
    pinned = cache.build(tiny_spec(*letters, overrides=["train.steps=100"]))
    assert letter_counts(cache.batches(pinned)) == [300, 100]


def test_a_source_that_repeats_more_than_four_times_gets_a_warning(cache, letters):
    cache.build(
        tiny_spec(*({"path": str(path), "weight": 1} for path in letters), overrides=["train.steps=100"])
    )
    assert [warning[:17] for warning in cache.warnings] == ["b is repeated 6.5"]


def test_stages_change_the_mixture_at_a_step_or_a_token_count(cache, letters):
    stages = "data.stages=[{step: 5, weights: {b: 1}}, {tokens: 1280, weights: {a: 1, b: 1}}]"
    batches = cache.batches(cache.build(tiny_spec(*letters, overrides=[stages])))
    assert [letter_counts(batches[a:b]) for a, b in itertools.pairwise([0, 5, 10, 20])] == [
        [15, 5],
        [0, 20],
        [20, 20],
    ]


def test_validation_of_one_long_file_is_fixed_and_never_trained_on(cache, tmp_path):
    (tmp_path / "long.txt").write_text(" ".join(f"w{n}" for n in range(60_000)))
    held_out = []
    for seed in (0, 1):
        changes = [f"train.seed={seed}", "train.seq_len=1000", "train.steps=110", "data.validation=0.05"]
        pinned = cache.build(tiny_spec(tmp_path / "long.txt", overrides=changes))
        (validation,) = cache.loader(pinned).validation()
        held_out.append(words_in(validation.sequences))
        trained = words_in(cache.batches(pinned).reshape(-1, 1001))
        assert not trained & held_out[-1] and len(trained | held_out[-1]) > 59_000
    assert held_out[0] == held_out[1] and 2500 < len(held_out[0]) < 3500
    assert max(int(word[1:]) for word in held_out[0]) > 50_000  # from all over the file


def words_in(rows):
    return {
        word
        for row in rows
        for word in bytes(n for n in row.tolist() if 0 <= n < 256).decode().split(" ")[1:-1]
    }
