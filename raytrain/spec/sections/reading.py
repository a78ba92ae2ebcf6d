"""The keys that say how files are read. A source and a task share them."""

import codecs
import re
from contextlib import suppress
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator
from pydantic.json_schema import SkipJsonSchema

from raytrain.spec.traits import Names
from raytrain.spec.values import AnyCase, Conflict, Name, PlainText, Section, Text, expect

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "megatron", "datatrove"]
# In a template: a doubled brace, or a column's name in braces.
TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}")
# Python also has codecs that no file is saved in, such as `punycode`.
_CHARSETS = ("utf-", "iso", "cp", "mac-", "euc", "gb", "big5", "shift", "koi8", "ascii", "tis")


def _charset(name: str) -> str:
    with suppress(LookupError):
        known = codecs.lookup(name).name
        if known.startswith(_CHARSETS):
            return known
    raise ValueError(f'"{name[:60]}" is no known encoding. Usual ones are utf-8, utf-16, cp1252 and latin-1')


def _names_a_column(template: str) -> str:
    if not any(match[1] for match in TEMPLATE_PART.finditer(template)):
        raise ValueError('it names no column. Put a name in braces, and quotes around it all: "{question}"')
    return template


Template = Annotated[
    PlainText, expect('text in quotes, such as "{question}"'), AfterValidator(_names_a_column)
]


def one_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


Texts = Annotated[list[PlainText], Field(max_length=100), BeforeValidator(one_as_list)]


class Readable(Section):
    path: Annotated[Text | None, Names.DATA] = None
    """A file, folder, glob, `s3://` URL, or the prefix of a `.bin`/`.idx` pair."""
    name: Name = Field(default_factory=str)
    """What metrics and stages call it. Default: the last part of its path."""
    column: PlainText | None = None
    """The field that holds the text or the messages; `a.b` is a nested one. Default: the evident one."""
    template: Template | None = None
    """Or: a document that is made of several columns, such as `"{title}\\n\\n{body}"`."""
    records: PlainText | None = None
    """The field of a `.json` file that holds its list of records, such as `data`."""
    format: Annotated[Format, AnyCase] | None = None
    """`text`, `jsonl`, `json`, `csv`, `tsv`, `parquet`, `arrow`, `megatron` or `datatrove`. Default: by each
    file's extension."""
    documents: Annotated[Literal["file", "line", "blank_line"], AnyCase] | None = None
    """What one document of a text file is: `file`, `line` or `blank_line`. Default: `file`."""
    separator: PlainText | None = None
    """Or: the text between two documents of a text file, such as `<|endoftext|>`."""
    exclude: Texts | None = None
    """Files and folders to leave out, as names or globs, such as `[drafts, "*.log"]`."""
    encoding: Annotated[PlainText, AfterValidator(_charset)] | None = None
    """That of its text, JSON and CSV files, such as `cp1252` or `utf-16`. Default: UTF-8."""
    header: bool | None = None
    """A table's first row names its columns. With `false` they are `1`, `2` and so on. Default: `true`."""
    quoting: bool | None = None
    """A table's fields may stand in quotes. Default: `true`; for TSV, as the file shows."""
    token_bytes: Literal[2, 4] | None = None
    """The width of an id in `.ds` files that have no `.index` or `.metadata` beside them."""
    # The version of the rules that make its tokens, or None for the newest. Only stored specs have this key:
    # the service sets it in a fork of an old run, and `parse_submitted_spec` refuses it from a user.
    preparation: SkipJsonSchema[Literal[1, 2] | None] = None

    @model_validator(mode="after")
    def _check_reading(self) -> Self:
        if re.match(r"\w+://[^/]*[@?:]", self.path or ""):
            raise Conflict(
                "path", "a URL takes no password and no options: the service uses its own credentials"
            )
        if self.documents and self.separator:
            raise Conflict("separator", "give documents or separator, not both")
        if self.column and self.template:
            raise Conflict("template", "give column or template, not both")
        return self

    @property
    def location(self) -> str:
        return self.path or ""
