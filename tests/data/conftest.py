import pytest

from raytrain.data.cache import cutting
from tests.support.local_cache import LocalCache


@pytest.fixture
def cache(tmp_path):
    return LocalCache(tmp_path)


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(cutting, "FIRST_SHARD_LENGTH", 4096)
