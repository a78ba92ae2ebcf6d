"""The real `datasets` client, against a stand-in for the Hub."""

import io
import json
import socket
import time
from functools import partial

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from huggingface_hub import HfFileSystem, HfFileSystemFile, close_session, constants

from raytrain.data.cache import cutting
from raytrain.data.sources.readers import hub as hub_reader
from raytrain.errors import BadInput, DataError, RaytrainError
from raytrain.utils import hub as publishing
from raytrain.utils.backoff import RetrySchedule
from tests.support.hub_stand_in import REPO, HubStandIn
from tests.support.local_cache import LocalCache
from tests.support.samples import documents, tiny_spec

pytestmark = pytest.mark.usefixtures("small_shards")
CARD = b"""---
configs:
- config_name: default
  data_files: [{split: train, path: data/train-*}]
- config_name: extra
  data_files: [{split: test, path: extra/*}]
---
"""
PARTS = [documents(300, seed) for seed in range(4)]


def parquet(texts, column="text"):
    out = io.BytesIO()
    pq.write_table(pa.table({column: texts, "url": texts[::-1]}), out, row_group_size=50)
    return out.getvalue()


@pytest.fixture
def hub(monkeypatch, tmp_path):
    with HubStandIn() as server:
        files = {f"data/train-{n}.parquet": parquet(texts) for n, texts in enumerate(PARTS)}
        server.commit(files | {"README.md": CARD, "extra/0.parquet": parquet(PARTS[2], "story")})
        url = f"{server.url}/{{repo_id}}/resolve/{{revision}}/{{filename}}"
        for name, value in {
            "ENDPOINT": server.url,
            "HF_HUB_OFFLINE": False,
            "HUGGINGFACE_CO_URL_TEMPLATE": url,
            "HF_HUB_CACHE": str(tmp_path / "hub"),
        }.items():
            monkeypatch.setattr(constants, name, value)
        for name, value in {
            "HF_ENDPOINT": server.url,
            "HF_HUB_OFFLINE": False,
            "HF_DATASETS_CACHE": tmp_path / "datasets",
            "STREAMING_READ_RETRY_INTERVAL": 0,
        }.items():
            monkeypatch.setattr(datasets.config, name, value)
        monkeypatch.setattr(hub_reader, "RETRY_SECONDS", RetrySchedule(*[0.01] * 8))
        monkeypatch.setattr(hub_reader, "PIN_RETRY_SECONDS", RetrySchedule(0.01))
        HfFileSystem.clear_instance_cache()
        yield server
        server.shutdown()


def as_a_file(texts, folder):
    (folder / "same.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    return LocalCache(folder / "other").everything(
        tiny_spec(folder / "same.jsonl", overrides=["data.validation=0", "train.steps=300"])
    )


def streamed(cache, **settings):
    return cache.everything(
        tiny_spec(
            {"hub": REPO, "shuffle_window": "32M", **settings},
            overrides=["data.validation=0", "train.steps=300"],
        )
    )


def test_dropped_connections_and_429s_lose_and_repeat_no_document(hub, cache, tmp_path, monkeypatch, caplog):
    """The outages begin in the middle of a file, and outlast the client's own retries."""
    lines = [json.dumps({"text": text}) for text in documents(3000)]
    hub.commit({"train.jsonl": "\n".join(lines).encode()})
    monkeypatch.setattr(HfFileSystemFile, "DEFAULT_BLOCK_SIZE", 2**15)
    monkeypatch.setattr(hub_reader, "RETRY_SECONDS", RetrySchedule(*[0.001] * 50))
    monkeypatch.setattr(datasets, "load_dataset", partial(datasets.load_dataset, chunksize=2**15))
    monkeypatch.setattr(time, "sleep", lambda seconds, sleep=time.sleep: sleep(min(seconds, 0.002)))
    monkeypatch.setattr(datasets.config, "STREAMING_READ_MAX_RETRIES", 1)
    hub.faults = [*[None] * 5, *[429] * 15, *[None] * 9, *["drop"] * 15, None, 503]
    assert streamed(cache) == as_a_file(documents(3000), tmp_path)
    assert not hub.faults and "file 1: " in caplog.text
    (entry,) = cache.index.summaries()
    assert entry.tokens == sum(len(text.encode()) + 1 for text in documents(3000))


def test_a_hub_that_never_answers_is_given_up_on(hub, cache, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_reader, "PIN_TIMEOUT_SECONDS", 0.05)
    monkeypatch.setattr(publishing, "TIMEOUT_SECONDS", 0.05)
    publishing.limit_waiting()
    close_session()  # as the client does after a connection that failed
    with socket.create_server(("127.0.0.1", 0)) as silent:
        monkeypatch.setattr(constants, "ENDPOINT", f"http://127.0.0.1:{silent.getsockname()[1]}")
        with pytest.raises(DataError, match="timed out"):
            cache.pin(tiny_spec({"hub": REPO}))
        with pytest.raises(RaytrainError, match="does not answer in time"):
            publishing.upload(tmp_path, "me/model", "hf_token", private=True)
    close_session()


@pytest.mark.parametrize("repo", ["me/a--b", "me/a..b", "me/a.", "me-/a", "me/a.git"])
def test_a_name_that_the_hub_forbids_is_refused_for_good(repo, tmp_path):
    with pytest.raises(BadInput, match="is not the name of a repository"):
        publishing.upload(tmp_path, repo, "hf_token", private=True)


def test_subset_split_and_column_come_from_the_hub_and_not_from_a_folder(hub, cache, tmp_path, monkeypatch):
    (tmp_path / REPO).mkdir(parents=True)
    monkeypatch.chdir(tmp_path)
    assert streamed(cache, subset="extra", split="test", column="story") == as_a_file(PARTS[2], tmp_path)


def test_it_is_read_only_as_far_as_needed_and_at_the_recorded_revision(hub, cache, tmp_path):
    first = hub.head
    pinned = cache.build(
        tiny_spec({"hub": REPO, "shuffle_window": 3000}, overrides=["data.validation=0"]), to_the_end=False
    )
    assert pinned.spec.data.sources[0].revision == first
    assert hub.downloaded == {"data/train-0.parquet"}
    hub.commit(hub.commits[first] | {"data/train-1.parquet": parquet(["changed"])})
    assert streamed(cache, revision=first) == as_a_file([text for part in PARTS for text in part], tmp_path)
    assert len(cache.index.summaries()) == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"hub": "lab/nothing"}, "lab/nothing"),
        ({"hub": REPO, "split": "nope"}, "nope"),
        ({"hub": REPO, "column": "nope"}, "text, url"),
    ],
)
def test_what_is_not_there_is_named(hub, cache, source, message):
    with pytest.raises(DataError, match=message):
        cache.build(tiny_spec(source))


def test_after_a_fault_parquet_is_read_from_the_row_group_that_was_under_way(hub, monkeypatch):
    pinned = hub_reader.pin(tiny_spec({"hub": REPO}).data.sources[0])
    plain, decoded = datasets.IterableDataset.__iter__, []

    def breaks_once(dataset):
        for row in plain(dataset):
            decoded.append(row)
            if len(decoded) == 221:
                raise ConnectionError("dropped")
            yield row

    (read, *_) = hub_reader.part_readers(pinned)
    monkeypatch.setattr(datasets.IterableDataset, "__iter__", breaks_once)
    assert [record["text"] for record, _ in read()] == PARTS[0]
    assert len(decoded) == 221 + 100


def test_a_stream_that_is_wanted_further_goes_on_where_it_stopped(hub, cache, monkeypatch):
    monkeypatch.setattr(cutting, "FIRST_SHARD_LENGTH", 2**11)
    plain, opened = hub_reader._rows, []
    monkeypatch.setattr(hub_reader, "_rows", lambda *each: opened.append(each[-1]) or plain(*each))
    source, counts = {"hub": REPO, "examples": False, "shuffle_window": "1k"}, []
    for steps in (20, 100):
        cache.build(
            tiny_spec(source, overrides=["data.validation=0", f"train.steps={steps}"]), to_the_end=False
        )
        counts.append((cache.index.summaries()[0].shards, len(opened)))
    assert counts[0][0] < counts[1][0] and counts[0][1] == counts[1][1]
