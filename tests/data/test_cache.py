"""What is built, when, and what a fault leaves."""

import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from raytrain.data.cache import index as index_module
from raytrain.data.cache import token_cache as cache_module
from raytrain.data.cache.index import shard_path
from raytrain.data.cache.readiness import whole
from raytrain.data.loading.loader import DataLoader
from raytrain.data.loading.plans import needs_to_finish, needs_to_start
from raytrain.data.loading.supply import CopyingSupply
from raytrain.errors import DataError
from tests.support.local_cache import LocalCache
from tests.support.samples import tiny_spec, write_corpus
from tests.support.service import eventually

pytestmark = pytest.mark.usefixtures("small_shards")


@pytest.fixture
def corpus(tmp_path):
    return write_corpus(tmp_path / "corpus.txt")


def spec_of(corpus, *overrides, **settings):
    return tiny_spec({"path": str(corpus), "documents": "blank_line", **settings}, overrides=overrides)


def key_of(pinned):
    return pinned.plan.sources[0].key


def test_a_touched_or_copied_file_is_not_tokenized_again(cache, corpus, tmp_path):
    key = key_of(cache.build(spec_of(corpus)))
    os.utime(corpus, (1, 1))
    (tmp_path / "copy.txt").write_bytes(corpus.read_bytes())
    assert key_of(cache.build(spec_of(corpus, "train.seed=5", "train.seq_len=8"))) == key
    assert key_of(cache.build(spec_of(tmp_path / "copy.txt"))) == key
    (entry,) = cache.index.summaries()
    assert entry.shards_built == entry.shards > 10 and entry.hits == 2


def test_the_key_covers_the_tokenizer_and_the_settings(cache, corpus):
    specs = [
        spec_of(corpus),
        spec_of(corpus, "data.tokenizer={train: 300}"),
        spec_of(corpus, "data.validation=0.1"),
    ]
    assert len({key_of(cache.pin(spec)) for spec in (*specs, spec_of(corpus, documents="file"))}) == 4


def test_a_changed_file_makes_a_new_entry_and_a_run_keeps_its_own(cache, corpus):
    pinned = cache.build(spec_of(corpus))
    before, stat = cache.batches(pinned), corpus.stat()
    corpus.write_bytes(corpus.read_bytes().replace(b"river", b"RIVER"))
    os.utime(corpus, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert key_of(cache.build(spec_of(corpus))) != key_of(pinned)
    assert np.array_equal(cache.batches(pinned), before)


def test_a_file_that_changes_before_it_is_cached_fails_instead_of_mixing(cache, corpus):
    pinned = cache.pin(spec_of(corpus))
    write_corpus(corpus, seed=1)
    with pytest.raises(DataError, match="changed before all its tokens were cached"):
        cache.wait_for(needs_to_finish(pinned.spec, pinned.plan))


def test_a_run_starts_on_a_partial_build_and_gets_the_batches_of_a_finished_one(corpus, tmp_path):
    spec = spec_of(corpus, "train.steps=3000", "data.validation=0", shuffle_window=2000)
    gate, threads, submitted = threading.Event(), ThreadPoolExecutor(2), []

    def submit(*call):
        if len(submitted) > 20:
            gate.wait()
        submitted.append(call)
        return threads.submit(*call)

    slow, finished = LocalCache(tmp_path / "slow", submit), LocalCache(tmp_path / "finished")
    pinned = slow.pin(spec)
    slow.wait_for(needs_to_start(pinned.spec, pinned.plan))
    slow.cache.want(needs_to_finish(pinned.spec, pinned.plan))
    feed = slow.loader(pinned)
    first = feed.batch(1)
    assert not slow.index.summaries()[0].complete
    gate.set()
    slow.wait_for(needs_to_finish(pinned.spec, pinned.plan))
    batches = np.stack([first, *map(feed.batch, range(2, 3001))])
    assert np.array_equal(batches, finished.batches(finished.build(spec)))


def test_a_build_goes_only_as_far_as_needed_and_later_on_from_its_finished_shards(cache, corpus, tmp_path):
    spec = spec_of(corpus, "data.validation=0", shuffle_window=2000)
    key = key_of(cache.build(spec, to_the_end=False))
    assert cache.index.summaries()[0].shards <= 3
    shard_path(cache.root, key, 9).write_bytes(b"left by a kill")
    cache.stop()
    restarted, fresh = LocalCache(tmp_path), LocalCache(tmp_path / "fresh")
    restarted.build(spec), fresh.build(spec)
    assert restarted.layout(key) == fresh.layout(key)
    assert restarted.index.summaries()[0].shards_built == len(fresh.layout(key).shards)


@pytest.mark.parametrize(
    "damage",
    [
        os.unlink,
        lambda path: os.truncate(path, 100),
        lambda path: path.write_bytes(path.read_bytes().replace(b"e\0", b"E\0", 9)),
    ],
)
def test_a_damaged_shard_is_noticed_and_rebuilt(damage, cache, corpus):
    pinned = cache.build(spec_of(corpus, "train.steps=300"))
    before, path = cache.batches(pinned), shard_path(cache.root, key_of(pinned), 3)
    content = path.read_bytes()
    damage(path)
    assert np.array_equal(cache.batches(pinned), before) and path.read_bytes() == content


def test_eviction_takes_the_least_recently_used_and_never_what_is_needed(cache, tmp_path):
    needed, old, new = (cache.build(spec_of(write_corpus(tmp_path / f"{n}.txt", 200, n))) for n in range(3))
    cache.cache.want(needs_to_finish(needed.spec, needed.plan))
    cache.cache.evict(sum(entry.file_bytes for entry in cache.index.summaries()) - 1)
    assert {entry.key for entry in cache.index.summaries()} == {key_of(needed), key_of(new)}
    assert not shard_path(cache.root, key_of(old), 0).parent.exists()
    cache.cache.evict(0)
    assert [entry.key for entry in cache.index.summaries()] == [key_of(needed)]


def test_a_full_disk_leaves_finished_entries_whole_and_the_build_goes_on_later(
    cache, corpus, tmp_path, monkeypatch
):
    finished = cache.build(spec_of(corpus))
    before, pinned = cache.batches(finished), cache.pin(spec_of(write_corpus(tmp_path / "other.txt", seed=1)))
    needs = whole(needs_to_finish(pinned.spec, pinned.plan))
    monkeypatch.setattr(cache_module, "RETRY_SECONDS", 0.01)

    def no_space(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as full:
        full.setattr(index_module, "write_atomically", no_space)
        cache.cache.want(needs)
        assert "disk is full" in eventually(lambda: cache.cache.trouble(key_of(pinned)))
        assert np.array_equal(cache.batches(finished), before)
    cache.wait_for(needs)
    assert all(entry.complete and not entry.trouble for entry in cache.index.summaries())


def test_the_workers_of_another_node_fetch_each_shard_once(cache, corpus, tmp_path):
    pinned, fetched = cache.build(spec_of(corpus, "train.steps=300")), []
    cache.fetch = lambda key, number: fetched.append(number) or cache.repair(key, number).read_bytes()

    def first_batch(_):
        return DataLoader(
            pinned.spec, pinned.plan, CopyingSupply(cache, tmp_path / "node", print, 10**9)
        ).batch(1)

    batches = list(ThreadPoolExecutor(3).map(first_batch, range(3)))
    assert all(np.array_equal(batch, cache.loader(pinned).batch(1)) for batch in batches)
    assert len(fetched) == len(set(fetched)) > 10
