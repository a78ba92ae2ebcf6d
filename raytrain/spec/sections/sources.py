"""The `data` section."""

import codecs
import re
from collections import Counter
from contextlib import suppress
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Discriminator, Field, Tag, model_validator
from pydantic.json_schema import SkipJsonSchema

from raytrain.spec.traits import Affects, Names
from raytrain.spec.values import (
    All,
    AnyCase,
    Conflict,
    Count,
    Name,
    Number,
    PlainText,
    Section,
    Share,
    Text,
    Whole,
    expect,
)

MAX_SOURCES = 1000
MAX_HELD_OUT = 0.9
BYTES_PER_TOKEN = 4  # assumed where the text is unknown
PLACEHOLDER = "TODO"  # for what an imported config does not give
BUILT_IN_TOKENIZERS = ("bytes", "none")
BYTES_VOCAB = 257  # every byte, and the end token

Format = Literal["text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "megatron", "datatrove"]
_ONLY_FOR = {
    "hub": ("subset", "split", "revision"),
    "path": ("format", "documents", "separator", "token_bytes", "exclude", "encoding", "header", "quoting"),
}
_SINCE_PREPARATION_2 = ("template", "prompt", "completion", "encoding", "header", "quoting")
# In a template: a doubled brace, or a column's name in braces.
TEMPLATE_PART = re.compile(r"\{\{|\}\}|\{([^{}\n]+)\}")
# Python also has codecs that no file is saved in, such as `punycode`.
_CHARSETS = ("utf-", "iso", "cp", "mac-", "euc", "gb", "big5", "shift", "koi8", "ascii", "tis")


def _charset(name: str) -> str:
    with suppress(LookupError):
        if (known := codecs.lookup(name).name).startswith(_CHARSETS):
            return known
    raise ValueError(f'"{name[:60]}" is no known encoding. Usual ones are utf-8, utf-16, cp1252 and latin-1')


def _names_a_column(template: str) -> str:
    if not any(match[1] for match in TEMPLATE_PART.finditer(template)):
        raise ValueError('it names no column. Put a name in braces, and quotes around it all: "{question}"')
    return template


Template = Annotated[
    PlainText, expect('text in quotes, such as "{question}"'), AfterValidator(_names_a_column)
]


def _one_as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


class Source(Section):
    path: Annotated[Text | None, Names.DATA] = None
    """A file, folder, glob, `s3://` URL, or the prefix of a `.bin`/`.idx` pair."""
    hub: Annotated[Text | None, Names.DATASET] = None
    """A dataset on the Hugging Face Hub. It is streamed, only as far as runs need."""
    builtin: Annotated[Literal["python-stdlib"], AnyCase] | None = None
    """`python-stdlib`: the interpreter's own library files."""
    name: Name = Field(default_factory=str)
    """What metrics and stages call this source. Default: the last part of its path."""
    weight: Number | None = None
    """Its share of the samples, relative to the others. Default: its size in bytes."""
    column: PlainText | None = None
    """The field that holds the text or the messages; `a.b` is a nested one. Default: the evident one."""
    template: Template | None = None
    """Or: a document that is made of several columns, such as `"{title}\\n\\n{body}"`."""
    prompt: Template | None = None
    """Or, with `completion`: an example's prompt, such as `"{question}"`."""
    completion: Template | None = None
    """Its answer, such as `"{answer}"`."""
    examples: bool | None = None
    """Its records are chats, or prompts with completions. Default: as its records show; on the Hub,
    only when fine-tuning."""
    format: Annotated[Format, AnyCase] | None = None
    """`text`, `jsonl`, `json`, `csv`, `tsv`, `parquet`, `arrow`, `megatron` or `datatrove`. Default: by each
    file's extension."""
    documents: Annotated[Literal["file", "line", "blank_line"], AnyCase] | None = None
    """What one document of a text file is: `file`, `line` or `blank_line`. Default: `file`."""
    separator: PlainText | None = None
    """Or: the text between two documents of a text file, such as `<|endoftext|>`."""
    exclude: Annotated[list[PlainText], Field(max_length=100), BeforeValidator(_one_as_list)] | None = None
    """Files and folders to leave out, as names or globs, such as `[drafts, "*.log"]`."""
    encoding: Annotated[PlainText, AfterValidator(_charset)] | None = None
    """That of its text, JSON and CSV files, such as `cp1252` or `utf-16`. Default: UTF-8."""
    header: bool | None = None
    """A table's first row names its columns. With `false` they are `1`, `2` and so on. Default: `true`."""
    quoting: bool | None = None
    """A table's fields may stand in quotes. Default: `true`; for TSV, as the file shows."""
    token_bytes: Literal[2, 4] | None = None
    """The width of an id in `.ds` files that have no `.index` or `.metadata` beside them."""
    subset: PlainText | None = None
    """The Hub dataset's configuration."""
    split: PlainText | None = None
    """The Hub dataset's split. Default: `train`."""
    revision: PlainText | None = None
    """The Hub dataset's branch, tag or commit. The resolved spec holds the commit."""
    shuffle_window: Annotated[Count | All, expect('a number of tokens, or "all"')] | None = None
    """Tokens in the first epoch's first shuffle window, or `all`. Default: 32M; on the Hub 2M."""
    # The version of the rules that make its tokens, or None for the newest. Only stored specs have this key:
    # the service sets it in a fork of an old run, and `parse_submitted_spec` refuses it from a user.
    preparation: SkipJsonSchema[Literal[1, 2] | None] = None

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        kinds = [kind for kind in ("path", "hub", "builtin") if getattr(self, kind)]
        if len(kinds) != 1:
            raise Conflict((), "a source needs exactly one of path, hub and builtin")
        for kind, keys in _ONLY_FOR.items():
            for key in keys:
                if kind not in kinds and getattr(self, key) is not None:
                    raise Conflict(key, f'only a source with "{kind}" takes this')
        if re.match(r"\w+://[^/]*[@?:]", self.path or ""):
            raise Conflict(
                "path", "a URL takes no password and no options: the service uses its own credentials"
            )
        if self.documents and self.separator:
            raise Conflict("separator", "give documents or separator, not both")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if bool(self.prompt) != bool(self.completion):
            raise Conflict("prompt" if self.prompt else "completion", "give both prompt and completion")
        if len(given := [key for key in ("column", "template", "prompt") if getattr(self, key)]) > 1:
            raise Conflict(given[1], f"give {given[0]} or {given[1]}, not both")
        if (self.template and self.examples) or (self.prompt and self.examples is False):
            raise Conflict("examples", "template makes documents, and prompt with completion makes examples")
        if self.preparation == 1:
            for key in _SINCE_PREPARATION_2:
                if getattr(self, key) is not None:
                    raise Conflict(
                        key,
                        "the parent run read this source by the rules of raytrain 0.1.0, which lack this "
                        "key. Give the source another name to read it by the newest rules",
                    )
        return self

    @property
    def location(self) -> str:
        return self.path or self.hub or self.builtin or ""


def _string_as_path(value: Any) -> Any:
    return {"path": value} if isinstance(value, str) else value


Sources = Annotated[
    list[Annotated[Source, BeforeValidator(_string_as_path, json_schema_input_type=Source | str)]],
    Field(min_length=1, max_length=MAX_SOURCES),
]


class TrainTokenizer(Section):
    train: Count
    """The vocabulary size of a byte-level BPE tokenizer that is trained on the sources."""

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if not BYTES_VOCAB <= self.train <= 2**20:
            raise Conflict("train", f"a trained vocabulary has {BYTES_VOCAB} to {2**20:,} tokens")
        return self


class Stage(Section):
    step: Whole | None = None
    """The stage begins once this many steps are done."""
    tokens: Whole | None = None
    """Or: once this many tokens are trained."""
    weights: dict[Name, Number]
    """The new weight of each source, by name. A source that is left out gets none."""

    @model_validator(mode="after")
    def _check_start(self) -> Self:
        if (self.step is None) == (self.tokens is None):
            raise Conflict((), "a stage needs exactly one of step and tokens")
        if not any(self.weights.values()):
            raise Conflict("weights", "at least one weight must be above 0")
        return self


def _by_form(form: type) -> Discriminator:
    # The tags start with "<" so that error locations can tell them from keys.
    return Discriminator(lambda value: "<nested>" if isinstance(value, form | Section) else "<plain>")


_HeldOut = Annotated[Annotated[Share, Tag("<plain>")] | Annotated[Sources, Tag("<nested>")], _by_form(list)]


class Data(Section):
    sources: Sources
    """What to train on. A plain string is a path."""
    tokenizer: Annotated[
        Annotated[
            Annotated[Text, Tag("<plain>")] | Annotated[TrainTokenizer, Tag("<nested>")], _by_form(dict)
        ]
        | None,
        Names.TOKENIZER,
    ] = None
    """A Hub id, a folder, a tokenizer.json, `bytes`, `{train: N}`, or `none` for tokenized data.
    Default: that of `model.from`, or else `{train: N}` with `model.vocab` or the preset's size."""
    chat_template: Annotated[
        Annotated[str, Field(min_length=1, max_length=100_000)] | None, Names.NOTHING
    ] = None
    """A Jinja template that takes the place of the tokenizer's."""
    validation: _HeldOut = 0.02
    """The share of each source that is held out, or a list of sources."""
    test: _HeldOut = 0.0
    """The same, for what is scored once, at the end. The two shares are 0.9 at most together."""
    validation_bytes: Count = 1_000_000
    """About the most text that one validation scores, over all sources."""
    seed: Whole | None = None
    """Decides the order of the data. Default: `train.seed`."""
    stages: Annotated[list[Stage], Affects.COURSE] = Field(default_factory=list, max_length=1000)
    """Later mixtures, in order."""

    @model_validator(mode="after")
    def _check_mixture(self) -> Self:
        if isinstance(self.tokenizer, str) and self.tokenizer.lower() in BUILT_IN_TOKENIZERS:
            self.tokenizer = self.tokenizer.lower()
        for section, sources in self.sections.items():
            _name_sources(sources, section)
        self._check_weights()
        if self.held_out_share > MAX_HELD_OUT:
            raise Conflict(
                "validation", f"{MAX_HELD_OUT:.0%} of the data at most can be held out, with the test"
            )
        names = [source.name for source in self.sources]
        for index, stage in enumerate(self.stages):
            for name in stage.weights.keys() - set(names):
                known = ", ".join(names[:20])
                raise Conflict(
                    ("stages", index, "weights", name), f"no source has this name; they are {known}"
                )
        return self

    def _check_weights(self) -> None:
        unweighted = [i for i, source in enumerate(self.sources) if source.weight is None]
        if len(self.sources) > 1:
            for index in unweighted:
                if self.sources[index].hub:
                    raise Conflict(("sources", index), "a streamed source in a mixture needs a weight")
        if unweighted and len(unweighted) < len(self.sources):
            raise Conflict(("sources", unweighted[0]), "has no weight: give every source one, or none")
        if not unweighted and not any(source.weight for source in self.sources):
            raise Conflict("sources", "at least one weight must be above 0")

    @property
    def validation_sources(self) -> list[Source]:
        return self.validation if isinstance(self.validation, list) else []

    @property
    def test_sources(self) -> list[Source]:
        return self.test if isinstance(self.test, list) else []

    @property
    def sections(self) -> dict[str, list[Source]]:
        """All sources, by the key that lists them."""
        return {"sources": self.sources, "validation": self.validation_sources, "test": self.test_sources}

    @property
    def test_share(self) -> float:
        return 0.0 if isinstance(self.test, list) else self.test

    @property
    def held_out_share(self) -> float:
        """For validation and the test together."""
        return (0.0 if isinstance(self.validation, list) else self.validation) + self.test_share


def _name_sources(sources: list[Source], section: str) -> None:
    taken = Counter(source.name for source in sources if source.name)
    for index, source in enumerate(sources):
        if source.name:
            if taken[source.name] > 1:
                raise Conflict((section, index, "name"), f'two sources are named "{source.name}"')
            continue
        parts = PurePosixPath(source.location).parts
        stem = next((part for part in reversed(parts) if "*" not in part), "source")[:150]
        source.name = stem if stem not in taken else f"{stem}-{index}"
        taken[source.name] += 1
