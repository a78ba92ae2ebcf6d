"""Sources in a real S3 server, SeaweedFS."""

import gzip
import json
import subprocess

import pytest
from pyarrow import fs

from raytrain.errors import DataError
from tests.support.local_cache import LocalCache
from tests.support.ray_cluster import free_port
from tests.support.samples import documents, tiny_spec
from tests.support.service import eventually
from tests.support.tools import needs

pytestmark = needs("weed")


def put(bucket, name, content):
    with bucket.open_output_stream(f"corpora/{name}", compression=None) as file:
        file.write(content)


@pytest.fixture(scope="module")
def bucket(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("s3"), free_port()
    identity = {
        "name": "test",
        "credentials": [{"accessKey": "key", "secretKey": "secret"}],
        "actions": ["Admin"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    ports = [
        f"-{part}.port{kind}={free_port()}"
        for part in ("master", "volume", "filer")
        for kind in ("", ".grpc")
    ]
    command = [
        "weed",
        "server",
        "-ip=127.0.0.1",
        "-ip.bind=127.0.0.1",
        f"-dir={folder}",
        *ports,
        "-master.telemetry=false",
    ]
    command += [
        "-s3",
        f"-s3.port={port}",
        f"-s3.port.grpc={free_port()}",
        "-s3.port.iceberg=0",
        f"-s3.config={folder}/s3.json",
    ]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in {
            "ENDPOINT_URL": f"http://127.0.0.1:{port}",
            "ACCESS_KEY_ID": "key",
            "SECRET_ACCESS_KEY": "secret",
            "DEFAULT_REGION": "us-east-1",
        }.items():
            patch.setenv(f"AWS_{name}", value)
        store = fs.S3FileSystem(endpoint_override=f"http://127.0.0.1:{port}", allow_bucket_creation=True)

        def is_up():
            assert server.poll() is None, (folder / "log").read_text()
            try:
                store.create_dir("corpora")
                put(store, "probe", b"x")
            except OSError:
                return False
            return True

        try:
            eventually(is_up)
            yield store
        finally:
            server.kill()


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


def test_a_missing_object_is_named(bucket, cache):
    with pytest.raises(DataError, match=r"s3://corpora/gone\.txt: no such file"):
        cache.pin(tiny_spec("s3://corpora/gone.txt"))
