"""Lets a spec name data that is in memory: a `datasets.Dataset`, a DataFrame or an Arrow table.

Each is uploaded as a Parquet file, so the run can resume and be run again after the notebook has ended.
"""

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from raytrain.client.transport import Connection
from raytrain.errors import Key, SpecError
from raytrain.utils.scratch import scratch_folder

ROW_GROUP_BYTES = 2**22  # The cache reads row groups of up to twice this size in any order.
_BATCH_ROWS = 1000


def with_tables_uploaded(connection: Connection, value: Any, key: Key = ()) -> Any:
    """Returns a copy of the spec's values that has a path on the service in the place of each table."""
    if _is_of_datasets(value, "DatasetDict", "IterableDatasetDict"):
        raise SpecError.at(key, f"this has several splits: take one of {', '.join(map(str, value))}")
    if _is_of_datasets(value, "IterableDataset"):
        raise SpecError.at(key, "an IterableDataset may have no end: give a Dataset, or name it with `hub`")
    if _is_of_datasets(value, "Dataset") or hasattr(value, "__arrow_c_stream__"):
        path = _uploaded(connection, value, key)
        return [path] if key[-1] in ("sources", "validation", "test", "tasks") else path
    if len(key) > 4:  # No source lies deeper, and a mapping may hold itself.
        return value
    if isinstance(value, Mapping):
        return {name: with_tables_uploaded(connection, inner, (*key, name)) for name, inner in value.items()}
    if isinstance(value, list):
        return [with_tables_uploaded(connection, inner, (*key, index)) for index, inner in enumerate(value)]
    return value


def _is_of_datasets(value: object, *classes: str) -> bool:
    """The library is slow to import, and whoever has one of its objects has imported it."""
    library = sys.modules.get("datasets")
    return library is not None and isinstance(value, tuple(getattr(library, name, ()) for name in classes))


def _uploaded(connection: Connection, table: Any, key: Key) -> str:
    import pyarrow

    from raytrain.client.uploads import SpecUploader

    # A source is named after its file, so this one's tells its place, as in `sources-0.parquet`.
    name = "-".join(str(part) for part in key if part not in ("data", "eval", "path"))
    with scratch_folder() as folder:
        file = folder / f"{name}.parquet"
        try:
            _write(table, file, key)
        except (pyarrow.ArrowException, ValueError, TypeError) as error:
            raise SpecError.at(key, f"this table cannot be stored: {error}") from None
        return SpecUploader(connection, lambda *_: None, {}).send(file, [file])


def _write(table: Any, file: Path, key: Key) -> None:
    """Equal rows give an equal file, so a second submit uploads and tokenizes nothing."""
    import pyarrow
    from pyarrow import parquet

    pandas = sys.modules.get("pandas")
    if _is_of_datasets(table, "Dataset"):
        if table.format["type"] == "custom":
            raise SpecError.at(key, "its `with_transform` would be lost: apply the function with `map`")
        parts = table.with_format("arrow").iter(_BATCH_ROWS)  # This follows a shuffle or a filter.
    elif pandas and isinstance(table, pandas.DataFrame):
        parts = [pyarrow.Table.from_pandas(table, preserve_index=False)]
    else:
        parts = [pyarrow.table(table)]

    writer = None
    for part in filter(len, parts):
        part = part.replace_schema_metadata()
        writer = writer or parquet.ParquetWriter(file, part.schema)
        writer.write_table(part, row_group_size=max(1, len(part) * ROW_GROUP_BYTES // max(1, part.nbytes)))
    if not writer:
        raise SpecError.at(key, "this table has no rows")
    writer.close()
