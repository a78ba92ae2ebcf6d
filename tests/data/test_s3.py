"""Sources in a real S3 server, SeaweedFS."""

import gzip
import io
import json

import pytest

from raytrain.archive.object_store import ObjectStore
from raytrain.errors import DataError
from tests.support.local_cache import LocalCache
from tests.support.s3_server import S3Server
from tests.support.samples import documents, tiny_spec
from tests.support.tools import needs

pytestmark = [needs("weed"), pytest.mark.long]


def put(bucket, name, content):
    with bucket.open_output_stream(f"corpora/{name}", compression=None) as file:
        file.write(content)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    with S3Server(tmp_path_factory.mktemp("s3"), "corpora") as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server.files


@pytest.mark.parametrize(
    "url", ["s3://corpora/stories", "s3://corpora/stories/", "s3://corpora/stories/*.jsonl.gz"]
)
def test_a_prefix_or_glob_gives_the_batches_of_local_files(url, bucket, cache, tmp_path):
    (tmp_path / "local").mkdir()
    for seed in range(2):
        content = gzip.compress(
            "\n".join(json.dumps({"text": text}) for text in documents(50, seed)).encode()
        )
        (tmp_path / "local" / f"{seed}.jsonl.gz").write_bytes(content)
        put(bucket, f"stories/{seed}.jsonl.gz", content)
    assert cache.everything(tiny_spec(url)) == LocalCache(tmp_path / "other").everything(
        tiny_spec(tmp_path / "local")
    )


def test_only_a_changed_object_makes_a_new_entry(bucket, cache):
    keys = []
    for content in (b"a" * 500, b"a" * 500, b"b" * 500):
        put(bucket, "one.txt", content)
        keys.append(cache.build(tiny_spec("s3://corpora/one.txt")).plan.sources[0].key)
    assert keys[0] == keys[1] != keys[2]


def test_a_prefix_may_have_spaces_accents_and_brackets(bucket, cache):
    url = "s3://corpora/my notés [2026]"
    ObjectStore(url).put("a b.txt", io.BytesIO(b"a" * 500))
    bucket.create_dir("corpora/my notés [2026]/empty")
    assert [file.path for file in cache.pin(tiny_spec(url)).recipes[0].corpus.files] == [f"{url}/a b.txt"]


def test_a_missing_object_is_named(bucket, cache):
    with pytest.raises(DataError, match=r"s3://corpora/gone\.txt: no such file"):
        cache.pin(tiny_spec("s3://corpora/gone.txt"))
