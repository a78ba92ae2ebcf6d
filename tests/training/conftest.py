import pytest
import torch

from tests.support.bench import Bench
from tests.support.local_cache import LocalCache
from tests.support.samples import write_corpus


@pytest.fixture(autouse=True)
def _one_thread():
    """Beside other tests, two threads would spend their time waiting for each other."""
    torch.set_num_threads(1)


@pytest.fixture
def bench(tmp_path, tmp_path_factory):
    cache, corpus = LocalCache(tmp_path), write_corpus(tmp_path / "corpus.txt", 200)
    return lambda *overrides: Bench(cache, corpus, tmp_path_factory.mktemp("run"), overrides)
