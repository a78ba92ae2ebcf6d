"""JSON and JSON Lines. They go through Python's parser, whose errors have a line."""

import json

from raytrain.data.sources.readers.messages import is_chat
from raytrain.data.sources.readers.records import Picker, Rows, field, listed
from raytrain.data.sources.readers.streams import (
    MAX_RECORD_CHARS,
    MAX_RECORD_VALUES,
    numbered_lines,
    open_text,
    require_unicode,
)
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError


class SpelledFloat(float):
    """As text, it is spelt as in its file: version 1.10 is not version 1.1."""

    spelling = ""

    def __str__(self) -> str:
        return self.spelling


def _spelled(text: str) -> SpelledFloat:
    number = SpelledFloat(text)
    number.spelling = text
    return number


SPELLING_DECODER = json.JSONDecoder(parse_float=_spelled)


def read_json_lines(
    path: str, pick: Picker, corpus: Corpus, extent: range | None = None, first_line: int = 1
) -> Rows:
    with open_text(path, corpus.encoding, extent) as file:
        for number, line in numbered_lines(file, path, first_line):
            # `cat a.jsonl b.jsonl` leaves b's byte-order mark at the start of a line.
            line = line.lstrip("\ufeff").strip()
            if line:
                if line == "[":
                    raise DataError(
                        f"{path}:{number}: this is a JSON list, not JSON Lines; set `format: json`"
                    )
                value = _parse_json(line, path, number, corpus)
                if corpus.records:
                    yield from _named_records(value, corpus.records, f"{path}:{number}")
                else:
                    yield value, f"{path}:{number}"


def read_json(path: str, pick: Picker, corpus: Corpus) -> Rows:
    """One record, or a list of them; or JSON Lines, which C4 and others call `.json`."""
    with open_text(path, corpus.encoding) as file:
        lines = (line.strip() for _, line in numbered_lines(file, path) if not line.isspace())
        first = next(lines, "")
        second = next(lines, "")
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
    value = _parse_json(whole, path, 1, corpus)
    if corpus.records:
        yield from _named_records(value, corpus.records, path)
        return
    records = _records_in(value, pick.wanted, corpus.preparation)
    is_example = is_chat(records) or (isinstance(value, dict) and value.keys() & {"instruction", "prompt"})
    if corpus.preparation > 1 and is_example:  # its list is a part of it
        records = [value]
    for number, record in enumerate(records, start=1):
        yield record, f"{path}: record {number}"


def _named_records(value: object, name: str, place: str) -> Rows:
    records = field(value, name)
    if not isinstance(records, list):
        names = listed(list(value) if isinstance(value, dict) else [])
        raise DataError(f'{place}: "{name}" is no list of records. The fields are: {names}')
    for number, record in enumerate(records, start=1):
        yield record, f"{place}: record {number}"


def _records_in(value: object, column: str | None, preparation: int) -> list[object]:
    if not isinstance(value, dict):
        return value if isinstance(value, list) else [value]
    for name, inner in value.items():
        if name.lower() in ([column.lower()] if column else ["text", "content"]):
            is_a_column = preparation < 3 or column or _only_wraps(value, name)
            return inner if isinstance(inner, list) and is_a_column else [value]
    names = [name for name, inner in value.items() if isinstance(inner, list) and name != "messages"]
    if len(names) == 1 and (preparation < 3 or _only_wraps(value, names[0])):
        return list(value[names[0]])
    return [value]


def _only_wraps(value: dict[str, object], name: str) -> bool:
    """Whether the file holds nothing but that list, so that it cannot be one record with a list in it."""
    return all(_is_bookkeeping(other, inner) for other, inner in value.items() if other != name)


def _is_bookkeeping(name: str, value: object) -> bool:
    if isinstance(value, str):
        return name.lower() in ("version", "split", "$schema")
    return value is None or isinstance(value, int | float)


def _parse_json(text: str, path: str, first_line: int, corpus: Corpus) -> object:
    if len(text) > MAX_RECORD_VALUES and sum(map(text.count, ",:[{")) > MAX_RECORD_VALUES:
        raise DataError(
            f"{path}:{first_line}: a JSON text has {MAX_RECORD_VALUES:,} commas, colons and brackets "
            "at most; save it as JSON Lines, with a document on each line"
        )
    try:
        return SPELLING_DECODER.decode(text) if corpus.preparation > 2 else json.loads(text)
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise DataError(f"{path}:{line}: not valid JSON: {error.msg} (column {error.colno})") from None
    except (RecursionError, ValueError) as error:
        raise DataError(f"{path}:{first_line}: not valid JSON: {error}") from None
