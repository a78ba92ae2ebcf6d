"""Which column of a record is its text. Many records decide, and a doubt is an error."""

import re
from collections.abc import Iterable, Sequence
from os.path import commonprefix
from typing import Any

from raytrain.data.sources.notes import COLUMN, Note, quoted
from raytrain.data.sources.readers.examples import CHATS, advice_on_examples, holds_messages
from raytrain.data.sources.readers.records import (
    Records,
    Rows,
    columns_of,
    field,
    filled,
    leaves,
    listed,
    named,
    require_columns,
    require_text,
    sampled,
    size_of,
)
from raytrain.data.sources.recipes import Corpus
from raytrain.errors import DataError

_OBVIOUS = ("text", "content")
_BODIES = ("body", "article", "document", "story")
_HEADINGS = ("title", "headline", "heading", "subject", "author", "name")
_ANSWERS = ("answer", "output", "response", "completion", "target", "solution")
_LABEL_NAME = re.compile(
    r"(.*[\W_])?((uu|gu|doc)?id|idx|index|key|url|uri|link|hash|sha\d*|md5|path|file(name)?|date|timestamp)",
    re.IGNORECASE,
)
_LABEL = re.compile(r"(\w+://|www\.|<?urn:)\S+|[\w-]+(\.[\w-]+)+/\S*|[0-9a-fA-F-]{16,}", re.ASCII)


class TextPicker:
    def __init__(self, corpus: Corpus) -> None:
        self.wanted = corpus.column
        self._template = corpus.template
        self._preparation = corpus.preparation
        self.chosen: str | None = None
        self._header: str | None = None  # its place
        self._header_names: Sequence[str] = ()
        self._without_text: set[str] = set()  # of a table's columns

    def columns(self, names: Sequence[str], strings: Sequence[str], place: str) -> list[str]:
        self._header = place
        self._header_names = names
        self._without_text = {*names} - {*strings}
        if not (self.wanted or self._template) and any(named(name, strings) for name in _OBVIOUS):
            telling = (*CHATS, *_ANSWERS, "answers") if self._preparation > 2 else CHATS
            return [name for name in names if name in strings or name.lower() in telling]  # and no pictures
        paths = columns_of(self._template) if self._template else [self.wanted] if self.wanted else []
        tops = [_column_holding(path, names) for path in paths]
        return list(dict.fromkeys(filter(None, tops))) if tops and all(tops) else list(names)

    def records(self, rows: Rows, head: Sequence[Any] = ()) -> Records:
        sample, place, rows = sampled(rows, head)
        if not sample:
            return
        place = self._header or place
        if self._template:
            paths = columns_of(self._template)
            require_columns(paths, sample, place)
            yield Note(", ".join(dict.fromkeys(paths)), COLUMN)
            yield from self._joined(self._template, paths, rows)
            return
        columns = leaves(sample)
        if not columns and not any(isinstance(record, dict) for record in sample):
            yield from (require_text(record, place) for record, place in rows)
            return
        if self.wanted:
            require_columns([self.wanted], sample, place)
        may_refuse = not self.wanted and self._preparation > 2
        column = self.wanted or (may_refuse and _body_column(columns))
        column = column or _text_column(columns, self._numeric(columns), sample, place)
        yield Note(named(column, list(columns)) or column, COLUMN)
        if not self.wanted:
            yield from _doubts(column, columns, self._preparation)
        is_settled = bool(self.wanted) or column.lower() in _OBVIOUS
        answers = _answer_names(self._header_names or list(columns))
        self.chosen = column if is_settled and not (may_refuse and answers) else None
        judged = {
            name for each in sample if isinstance(each, dict) for name in each if each[name] not in (None, "")
        }
        for record, place in rows:
            value = field(record, column) if isinstance(record, dict) else record
            if value is None and self.wanted:
                yield Note(f"{quoted(column)} is null or missing, so the record is left out", "record")
            elif isinstance(value, str):
                for name in () if is_settled or not isinstance(record, dict) else record.keys() - judged:
                    if size_of(record[name]) > len(value):
                        raise DataError(
                            f"{place}: {quoted(name)} has more text than {quoted(column)}, which the "
                            "first records suggest. Set `column` on the source to the one to train on"
                        )
                if may_refuse and isinstance(record, dict) and len(record) > 1:
                    self._refuse_an_answer_beside(column, value, record, place)
                yield require_text(value, place)
            else:
                raise DataError(f"{place}: {_no_text(column, record, value, list(columns))}")

    def _refuse_an_answer_beside(self, column: str, text: str, record: dict[str, Any], place: str) -> None:
        """The text may be a question, and its answer would be lost. One that it holds already is not."""
        for name in _answer_names(record):
            answer = record[name]
            if name == column or answer in (None, "", [], {}):
                continue
            is_number = isinstance(answer, int | float) or name in self._without_text
            if is_number and name.strip().lower() == "target":  # That is the usual name of a class's number.
                continue
            if isinstance(answer, str) and not is_number and text.rstrip().endswith(answer.strip()):
                continue
            raise DataError(
                f"{place}: {quoted(column)} lies beside the answer {quoted(name)}, so it is unclear what to "
                f'train on. Set `prompt: "{{{column}}}", completion: "{{{name}}}"` on the source to learn '
                f"the answers, or `column: {column}` for that text alone"
            )

    def _numeric(self, columns: dict[str, list[Any]]) -> set[str]:
        """A CSV file has only strings, but its reader knows which are numbers."""
        return {name for name in self._without_text if all(map(_is_text, columns.get(name, [])))}

    @staticmethod
    def _joined(template: str, paths: list[str], rows: Rows) -> Records:
        for record, place in rows:
            for path in {path for path in paths if field(record, path) is None}:
                yield Note(f"{quoted(path)} is null or missing, so it gives no text", "record")
            yield filled(template, record, place)


def _answer_names(names: Iterable[str]) -> list[str]:
    return [name for name in names if name.strip().lower() in (*_ANSWERS, "answers")]


def _body_column(columns: dict[str, list[Any]]) -> str | None:
    """An article's body is evident where all else together, such as its title and tags, is far shorter."""
    if any(named(obvious, list(columns)) for obvious in _OBVIOUS):
        return None
    for name in filter(None, (named(body, list(columns)) for body in _BODIES)):
        others = [other for other in columns if other != name and not _is_label(other, columns[other])]
        texts = [other for other in others if "." not in other and any(map(_is_text, columns[other]))]
        has_only_headings = all(other.strip().lower() in _HEADINGS for other in texts)
        is_longest = size_of(columns[name]) > 2 * sum(size_of(columns[other]) for other in others)
        if has_only_headings and is_longest and all(map(_is_text, columns[name])):
            return name
    return None


def _column_holding(path: str, names: Sequence[str]) -> str | None:
    outer = (name for name in names if path.lower().startswith(f"{name.strip().lower()}."))
    return named(path, names) or next(outer, None)


def _is_text(value: Any) -> bool:
    return isinstance(value, str)


def _is_label(name: str, values: list[Any]) -> bool:
    """Ids, URLs and the like: they name a document, and are not its text."""
    texts = [value.strip() for value in values if isinstance(value, str) and value.strip()]
    if not texts or any(len(text.split(maxsplit=2)) > 2 for text in texts):
        return False
    stem = commonprefix(texts)  # noqa: RUF071  (by characters, as meant)
    is_serial = len(texts) > 2 and bool(stem) and all(text[len(stem) :].isdecimal() for text in texts)
    is_named_so = bool(_LABEL_NAME.fullmatch(name.strip()))
    return is_named_so or (is_serial and " " not in stem) or all(map(_LABEL.fullmatch, texts))


def _text_column(columns: dict[str, list[Any]], numeric: set[str], sample: list[Any], place: str) -> str:
    sizes = {name: size_of(values) for name, values in columns.items() if name not in numeric}
    strings = [name for name in sizes if any(_is_text(each) and each.strip() for each in columns[name])]
    wordy = [name for name in strings if not _is_label(name, columns[name])]
    lists = [name for name in sizes if any(isinstance(value, list) and value for value in columns[name])]
    for name in filter(None, (named(obvious, list(columns)) for obvious in _OBVIOUS)):
        is_outweighed = any(sizes[other] > sizes.get(name, 0) for other in (*wordy, *lists))
        if name in wordy or not is_outweighed:
            return name
    if len(columns) == 1 and strings and not holds_messages(columns[strings[0]]):
        return strings[0]
    top_level = {name for record in sample if isinstance(record, dict) for name in record}
    longest = max(wordy, key=sizes.__getitem__, default=None)
    if longest and not holds_messages(columns[longest]):
        # Short metadata, in a list or a nested field, is no rival. Any other string or an answer is.
        rivals = [name for name in (*wordy, *lists) if 2 * sizes[name] > sizes[longest]]
        rivals += [name for name in wordy if name in top_level]
        rivals += [name for name in columns if name.lower() in _ANSWERS or holds_messages(columns[name])]
        if set(rivals) == {longest}:
            return longest
    candidates = sorted(wordy, key=sizes.__getitem__, reverse=True)
    largest = next((name for name in lists if sizes[name] > sizes.get(longest or "", 0)), None)
    if largest:
        advice = (
            f"Most of its text is in the list {quoted(largest)}: join that into one text or into messages. "
            f"If each of its items is a record, set `records: {largest}` on the source"
        )
    else:
        advice = _advice([name for name in columns if name in candidates[:2]], longest)
    raise DataError(
        f"{place}: cannot tell which column holds the text. The columns are: {listed(list(columns))}. "
        + (advice_on_examples(columns) or advice)
    )


def _advice(likeliest: list[str], longest: str | None) -> str:
    if longest is None:
        return (
            "None of them holds plain text in the first records. To train on one, set `column` on the source"
        )
    advice = f"Set `column: {longest}` on the source"
    if len(likeliest) < 2:
        return advice
    first, second = (f"{{{name}}}" for name in likeliest)
    return (
        f'{advice}, or `template: "{first}\\n\\n{second}"` to join two, or '
        f'`prompt: "{first}", completion: "{second}"` to learn the second alone'
    )


def _doubts(column: str, columns: dict[str, list[Any]], preparation: int) -> Records:
    """A column that has the usual name is taken, but it may not be what was meant."""
    if _is_label(column, columns[column]):
        yield Note(f"{quoted(column)} looks like ids or URLs, not like text", "file")
    if named("role", list(columns)) and column.lower() == "content":
        yield Note("each record looks like one message, and is trained on as text without its role", "file")
    for name, values in columns.items():
        if holds_messages(values):
            yield Note(
                f"{quoted(column)} is read as text, and the messages in {quoted(name)} are not", "file"
            )
        elif any(map(_is_text, values)) and not _is_label(name, values):
            is_longer = size_of(values) > 2 * size_of(columns[column])
            is_answer = preparation < 3 and name.lower() in _ANSWERS
            is_heading = column.lower() in _BODIES and name.lower() in _HEADINGS
            if name != column and (is_longer or is_answer or is_heading):
                yield Note(f"{quoted(column)} is read, and {quoted(name)} is not: `column` chooses", "file")


def _no_text(column: str, record: Any, value: Any, names: list[str]) -> str:
    if holds_messages([value]):
        return f'"{column}" holds messages, not text. Set `examples: true` on the source'
    if value is not None or not isinstance(record, dict):
        inner = [name for name in names if name.startswith(f"{column}.")]
        found = "null" if value is None else type(value).__name__
        return f'expected text, not {found}, in "{column}". The columns are: {listed(inner or names)}'
    is_there = named(column, list(leaves([record])))
    cause = f'expected text, not null, in "{column}"' if is_there else f'the record has no "{column}"'
    return (
        f"{cause}. The columns are: {listed(names)}. "
        f"Set `column: {column}` on the source to leave such records out"
    )
