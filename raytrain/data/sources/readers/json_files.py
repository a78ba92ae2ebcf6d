"""JSON and JSON Lines. They go through Python's parser, whose errors have a line."""

import json

from raytrain.data.sources.readers.messages import is_chat
from raytrain.data.sources.readers.records import Picker, Rows
from raytrain.data.sources.readers.streams import (
    MAX_RECORD_CHARS,
    MAX_RECORD_VALUES,
    numbered_lines,
    open_text,
    require_unicode,
)
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError


def read_json_lines(path: str, pick: Picker, corpus: Corpus) -> Rows:
    with open_text(path, corpus.encoding) as file:
        for number, line in numbered_lines(file, path):
            # `cat a.jsonl b.jsonl` leaves b's byte-order mark at the start of a line.
            if line := line.lstrip("\ufeff").strip():
                if line == "[":
                    raise DataError(
                        f"{path}:{number}: this is a JSON list, not JSON Lines; set `format: json`"
                    )
                yield _parse_json(line, path, number), f"{path}:{number}"


def read_json(path: str, pick: Picker, corpus: Corpus) -> Rows:
    """A list of records, bare or under one key; or JSON Lines, which C4 and others call `.json`."""
    with open_text(path, corpus.encoding) as file:
        lines = (line.strip() for _, line in numbered_lines(file, path) if not line.isspace())
        first, second = next(lines, ""), next(lines, "")
    if not first or (second and first.startswith("{") and first.endswith("}")):
        yield from read_json_lines(path, pick, corpus)
        return
    with open_text(path, corpus.encoding) as file:
        whole = file.read(MAX_RECORD_CHARS + 1)
    if len(whole) > MAX_RECORD_CHARS:
        raise DataError(
            f"{path}: a JSON file is {MAX_RECORD_CHARS // 2**20} MiB at most; save it as JSON Lines"
        )
    require_unicode(whole, path, 1)
    value = _parse_json(whole, path, 1)
    records = _records_in(value, pick.wanted)
    is_example = is_chat(records) or (isinstance(value, dict) and value.keys() & {"instruction", "prompt"})
    if corpus.preparation > 1 and is_example:  # its list is a part of it
        records = [value]
    for number, record in enumerate(records, start=1):
        yield record, f"{path}: record {number}"


def _records_in(value: object, column: str | None) -> list[object]:
    if isinstance(value, dict):
        for name, inner in value.items():
            if name.lower() in ([column.lower()] if column else ["text", "content"]):
                return inner if isinstance(inner, list) else [value]
        lists = [inner for name, inner in value.items() if isinstance(inner, list) and name != "messages"]
        return lists[0] if len(lists) == 1 else [value]
    return value if isinstance(value, list) else [value]


def _parse_json(text: str, path: str, first_line: int) -> object:
    if len(text) > MAX_RECORD_VALUES and sum(map(text.count, ",:[{")) > MAX_RECORD_VALUES:
        raise DataError(
            f"{path}:{first_line}: a JSON text has {MAX_RECORD_VALUES:,} commas, colons and brackets "
            "at most; save it as JSON Lines, with a document on each line"
        )
    try:
        return json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DataError(f"{path}:{line}: not valid JSON: {error.msg} (column {error.colno})") from None
    except (RecursionError, ValueError) as error:
        raise DataError(f"{path}:{first_line}: not valid JSON: {error}") from None
