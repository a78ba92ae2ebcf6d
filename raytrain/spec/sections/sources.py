"""The `data` section."""

from collections import Counter
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from raytrain.spec.sections.evaluation import MAX_TASKS, Task, TaskOrName
from raytrain.spec.sections.factories import Options, Reference
from raytrain.spec.sections.reading import Readable, Template, one_as_list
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
MAX_DOCUMENT_CHARS = 1_000_000  # that a bound on a document's length may name
CLEANING_KEYS = ("deduplicate", "min_chars", "max_chars", "decontaminate")

_ONLY_FOR = {
    "hub": ("subset", "split", "revision"),
    "path": (
        *("format", "records", "documents", "separator", "token_bytes"),
        *("exclude", "encoding", "header", "quoting"),
    ),
}
# By the version of an older preparation: the release that had it, and the keys that it lacks.
_SINCE_PREPARATION_3 = ("records", "roles", *CLEANING_KEYS)
_SINCE_PREPARATION_2 = ("template", "prompt", "completion", "encoding", "header", "quoting")
OLD_PREPARATIONS = {
    1: ("0.1.0", (*_SINCE_PREPARATION_2, *_SINCE_PREPARATION_3)),
    2: ("0.2.0", _SINCE_PREPARATION_3),
}


def _false_as_none(value: Any) -> Any:
    """A sweep over `false,exact` reads naturally, and YAML makes a boolean of the first."""
    return "none" if value is False else value


Deduplication = Annotated[Literal["none", "exact", "near"], AnyCase, BeforeValidator(_false_as_none)]
Chars = Annotated[Whole, Field(le=MAX_DOCUMENT_CHARS)]
_TaskList = Annotated[list[TaskOrName], Field(max_length=MAX_TASKS), BeforeValidator(one_as_list)]
_Decontamination = Annotated[
    Annotated[bool, Tag("<plain>")] | Annotated[_TaskList, Tag("<nested>")],
    Discriminator(lambda value: "<plain>" if isinstance(value, bool) else "<nested>"),
]


class Source(Readable):
    hub: Annotated[Text | None, Names.DATASET] = None
    """A dataset on the Hugging Face Hub. It is streamed, only as far as runs need."""
    builtin: Annotated[Literal["python-stdlib"], AnyCase] | None = None
    """`python-stdlib`: the interpreter's own library files."""
    weight: Number | None = None
    """Its share of the samples, relative to the others. Default: its size in bytes."""
    prompt: Template | None = None
    """In place of `column`, with `completion`: an example's prompt, such as `"{question}"`."""
    completion: Template | None = None
    """Its answer, such as `"{answer}"`."""
    examples: bool | None = None
    """Its records are chats, or prompts with completions. Default: as its records show; on the Hub,
    only when fine-tuning."""
    roles: Annotated[dict[Name, Name] | None, Names.NOTHING] = None
    """What its chats' unusual roles stand for, such as `{bot: assistant}`."""
    subset: PlainText | None = None
    """The Hub dataset's configuration."""
    split: PlainText | None = None
    """The Hub dataset's split. Default: `train`."""
    revision: PlainText | None = None
    """The Hub dataset's branch, tag or commit. The resolved spec holds the commit."""
    shuffle_window: Annotated[Count | All, expect('a number of tokens, or "all"')] | None = None
    """Tokens in the first epoch's first shuffle window, or `all`. Default: 32M; on the Hub 2M; `all` for
    files that can be read only from their start."""
    deduplicate: Deduplication | None = None
    """Train on one of each group of copies: `exact` ones, or also `near` ones. Default: `none`."""
    min_chars: Chars | None = None
    """Leave out documents with fewer characters."""
    max_chars: Chars | None = None
    """Leave out documents with more characters."""
    decontaminate: _Decontamination | None = None
    """Leave out documents that quote an item of these tasks. `true`: those of the `eval` section."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        kinds = [kind for kind in ("path", "hub", "builtin") if getattr(self, kind)]
        if len(kinds) != 1:
            raise Conflict((), "a source needs exactly one of path, hub and builtin")
        for kind, keys in _ONLY_FOR.items():
            for key in keys:
                if kind not in kinds and getattr(self, key) is not None:
                    raise Conflict(key, f'only a source with "{kind}" takes this')
        if self.max_chars is not None and self.max_chars < (self.min_chars or 1):
            raise Conflict("max_chars", "no document can be that short")
        return self

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if bool(self.prompt) != bool(self.completion):
            raise Conflict("prompt" if self.prompt else "completion", "give both prompt and completion")
        if self.prompt and (self.column or self.template):
            raise Conflict("prompt", f"give {'column' if self.column else 'template'} or prompt, not both")
        if (self.template and self.examples) or (self.prompt and self.examples is False):
            raise Conflict("examples", "template makes documents, and prompt with completion makes examples")
        return self

    @model_validator(mode="after")
    def _check_preparation(self) -> Self:
        if self.preparation is None:
            return self
        release, lacking = OLD_PREPARATIONS[self.preparation]
        for key in lacking:
            if getattr(self, key) is not None:
                raise Conflict(
                    key,
                    f"the parent run read this source by the rules of raytrain {release}, which lack this "
                    "key. Give the source another name to read it by the newest rules",
                )
        return self

    @property
    def location(self) -> str:
        return self.path or self.hub or self.builtin or ""

    @property
    def decontamination_tasks(self) -> list[Task]:
        return self.decontaminate if isinstance(self.decontaminate, list) else []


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
    special_tokens: Annotated[list[Name], Field(max_length=1000)] | None = None
    """Tokens to add to the tokenizer, such as `[<pause>]`. They follow its own, so the vocabulary grows."""
    transform: Annotated[Reference | None, Names.CODE] = None
    """A function of your own that changes the tokens of each training document, as `FILE.py:FUNCTION`."""
    options: Options = None
    """Keyword arguments for it."""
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
        self._check_cleaning()
        if self.options and not self.transform:
            raise Conflict("options", "they are for a function, and there is no data.transform")
        if self.special_tokens and self.tokenizer == "none":
            raise Conflict("special_tokens", "they are added to a tokenizer, and data.tokenizer is none")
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

    def _check_cleaning(self) -> None:
        for section in ("validation", "test"):
            for index, source in enumerate(self.sections[section]):
                for key in CLEANING_KEYS:
                    if getattr(source, key) is not None:
                        raise Conflict((section, index, key), "only what is trained on is cleaned")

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
    def validation_share(self) -> float:
        return 0.0 if isinstance(self.validation, list) else self.validation

    @property
    def held_out_share(self) -> float:
        """For validation and the test together."""
        return self.validation_share + self.test_share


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
