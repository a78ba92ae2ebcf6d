"""Datasets on the Hugging Face Hub, streamed at one commit."""

import logging
import time
from bisect import bisect_right
from collections.abc import Callable, Iterator
from functools import partial
from itertools import accumulate, chain, islice
from typing import Any, TypeVar

import datasets
import fsspec
import pyarrow.parquet as pq
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled

from raytrain.data.sources.readers.records import Rows
from raytrain.data.sources.recipes import PinnedHub
from raytrain.errors import DataError
from raytrain.spec import Source
from raytrain.utils.backoff import RetrySchedule
from raytrain.utils.formatting import first_words
from raytrain.utils.hub import limit_waiting

T = TypeVar("T")
log = logging.getLogger(__name__)

# Between tries, about 6 minutes in all: the Hub counts requests in windows of 5.
RETRY_SECONDS = RetrySchedule(0.5, 1, 2, 4, 8, 15, 30, 60, 60, 60, 60, 60)
# A user is waiting to hear whether the dataset exists.
PIN_RETRY_SECONDS = RetrySchedule(0.5, 1, 2, 4, 8)
PIN_TIMEOUT_SECONDS = 30.0

datasets.disable_progress_bars()


def pin(source: Source) -> PinnedHub:
    repo = source.location
    ask = partial(HfApi().dataset_info, repo, revision=source.revision, timeout=PIN_TIMEOUT_SECONDS)
    info = _retrying(repo, ask, PIN_RETRY_SECONDS)
    return PinnedHub(repo, str(info.sha), source.subset, source.split or "train")


def part_readers(hub: PinnedHub) -> list[Callable[[], Rows]]:
    dataset = _retrying(hub.repo, partial(_open, hub), RETRY_SECONDS)

    def read(index: int) -> Rows:
        sizes = partial(_row_groups, hub, index, dataset.num_shards)
        return _rows(dataset.shard(dataset.num_shards, index), sizes, f"{hub.repo}, file {index + 1}")

    return [partial(read, index) for index in range(dataset.num_shards)]


def _open(hub: PinnedHub) -> Any:
    limit_waiting()
    # By its bare name, a folder of that name in the working directory would be read instead.
    dataset = datasets.load_dataset(
        f"hf://datasets/{hub.repo}", hub.subset, split=hub.split, revision=hub.revision, streaming=True
    )
    return dataset.decode(False) if dataset.features else dataset  # pictures beside the text stay bytes


def _row_groups(hub: PinnedHub, index: int, parts: int) -> list[int]:
    """The rows in each of a Parquet file's. None for any other file, or where the dataset filters them."""
    config = datasets.load_dataset_builder(
        f"hf://datasets/{hub.repo}", hub.subset, revision=hub.revision
    ).config
    files = (config.data_files or {}).get(hub.split, [])
    if len(files) != parts or not files[index].endswith(".parquet") or getattr(config, "filters", None):
        return []
    with fsspec.open(files[index]) as file:
        metadata = pq.read_metadata(file)
    return [metadata.row_group(group).num_rows for group in range(metadata.num_row_groups)]


def _after(part: Any, given: int, sizes: list[int]) -> Iterator[Any]:
    """Parquet is read again from the row group that was under way, and any other file from its start."""
    if not sizes or (groups := part.reshard()).num_shards != len(sizes):
        return islice(part, given, None)
    starts = list(accumulate(sizes, initial=0))
    first = bisect_right(starts, given) - 1
    rest = (groups.shard(len(sizes), group) for group in range(first, len(sizes)))
    return islice(chain.from_iterable(rest), given - starts[first], None)


def _rows(part: Any, row_groups: Callable[[], list[int]], place: str) -> Rows:
    """After a fault the file is opened again, and the rows already given are passed over."""
    given = 0
    retries = 0
    while True:
        before = given
        try:
            for record in _after(part, given, row_groups() if given else []):
                yield record, f"{place}: row {given + 1}"
                given += 1
            return
        except Exception as error:
            if given > before:
                retries = 0
            _wait_or_raise(place, error, RETRY_SECONDS.next_delay(retries))
            retries += 1


def _retrying(place: str, call: Callable[[], T], schedule: RetrySchedule) -> T:
    retries = 0
    while True:
        try:
            return call()
        except Exception as error:
            _wait_or_raise(place, error, schedule.next_delay(retries))
            retries += 1


def _wait_or_raise(place: str, error: Exception, delay: float | None) -> None:
    """Sleeps until the next try. Raises if the error is permanent, or if no retry is left."""
    if isinstance(error, DataError):
        raise error
    cause = first_words(error, 500) or type(error).__name__
    if delay is None or not _is_transient(error):
        raise DataError(f"cannot read {place} from the Hub: {cause}") from error
    log.warning("%s: %s; trying again in %g s", place, cause, delay)
    time.sleep(delay)


def _is_transient(error: BaseException | None) -> bool:
    # The clients wrap the network's errors in several layers, some of them FileNotFoundError.
    while error is not None:
        if isinstance(error, OfflineModeIsEnabled):
            return False
        if isinstance(error, HfHubHTTPError):
            return error.response.status_code in (408, 429) or error.response.status_code >= 500
        names = {kind.__name__ for kind in type(error).__mro__}
        if "TransportError" in names or (names & {"ConnectionError", "TimeoutError"} and not error.__cause__):
            return True
        error = error.__cause__ or error.__context__
    return False
