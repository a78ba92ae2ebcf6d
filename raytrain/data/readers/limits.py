"""What one record may hold, so that a small compressed file cannot take all the memory."""

from raytrain.errors import DataError

MAX_RECORD_CHARS = 128 * 2**20
MAX_RECORD_VALUES = 4_000_000  # however short, each becomes an object of about 70 bytes
MAX_EXPANSION = 100  # of a Parquet or Arrow block that is larger than a record. Prose has about 3
# An example is tokenized in one piece, and its chat is rendered again for each answer.
MAX_EXAMPLE_CHARS, MAX_MESSAGES = 4_000_000, 2000


def require_small_record(place: str, chars: int = 0, values: int = 0) -> None:
    if chars > MAX_RECORD_CHARS:
        raise DataError(f"{place}: a record is {MAX_RECORD_CHARS // 2**20} MiB at most")
    if values > MAX_RECORD_VALUES:
        raise DataError(f"{place}: a record has {MAX_RECORD_VALUES:,} values at most")
