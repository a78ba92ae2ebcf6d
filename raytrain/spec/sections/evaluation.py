"""The `eval` section, and the spec of a job that scores other models."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, ValidationError, model_validator

from raytrain.errors import BadInput
from raytrain.spec.sections.reading import Readable, Texts
from raytrain.spec.traits import Names
from raytrain.spec.values import AnyCase, Conflict, Count, Name, PlainText, Section, Text, Whole, expect

MAX_TASKS = 100
MAX_MODELS = 1000
MAX_SHOTS = 100
DEFAULT_SEED, DEFAULT_CONTEXT = 1234, 4096  # the seed is lm-eval's
MAX_CHOICES = 1000
QUESTION_KEYS = ("query", "choices", "gold", "gold_is", "continuation", "contexts", "delimiter")
WRITING_KEYS = ("answer", "match", "pattern", "until", "max_tokens", "chat")
_LIKELIHOOD_KEYS = ("choices", "gold", "gold_is", "continuation", "contexts")
BENCHMARK_NAME = re.compile(r"[\w-]+", re.ASCII)


FieldNames = Annotated[list[PlainText], Field(min_length=2, max_length=MAX_CHOICES)]
_OneOrSeveral = Annotated[PlainText | FieldNames, expect("a field's name, or a list of two or more")]
_Stop = Annotated[Annotated[str, Field(min_length=1, max_length=100)], Names.NOTHING]


def _compiling(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"it is no regular expression: {error}") from None
    return pattern


def _as_list(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_Pattern = Annotated[str, Field(min_length=1, max_length=1000), AfterValidator(_compiling)]
_Stops = Annotated[
    Annotated[list[_Stop], Field(min_length=1, max_length=20)],
    BeforeValidator(_as_list, json_schema_input_type=list[str] | str),
]


class Task(Readable):
    lm_eval: Annotated[Text | None, Names.BENCHMARK] = None
    """In place of `path`: a task or a group of lm-eval, such as `hellaswag`, or its YAML file."""
    query: PlainText | None = None
    """The field that holds the question or the context, or a template, such as `"{passage}\\n{question}"`."""
    choices: _OneOrSeveral | None = None
    """The field that holds the list of choices, or one field for each choice."""
    gold: PlainText | None = None
    """The field that tells the right choice."""
    gold_is: Annotated[Literal["from_0", "from_1", "letter", "text"], AnyCase] | None = None
    """How it does: `from_0`, `from_1`, `letter` or `text`. Default: the only way that fits every record."""
    continuation: PlainText | None = None
    """The field that holds the text after the query, or after each of `contexts`."""
    contexts: _OneOrSeveral | None = None
    """The field that holds the contexts to choose among, or one field for each."""
    delimiter: Annotated[Annotated[str, Field(max_length=100)] | None, Names.NOTHING] = None
    """What stands between a context and its answer. Default: a space, where the text needs one."""
    answer: PlainText | None = None
    """The field that holds the answer that the model is to write, or a list of right ones."""
    match: Annotated[Literal["exact", "number"], AnyCase] | None = None
    """What is compared: the `exact` text, or the last `number` in it. Default: `exact`."""
    pattern: Annotated[_Pattern | None, Names.NOTHING] = None
    """A regular expression. Only its first match in what the model wrote counts, or that match's group."""
    until: _Stops | None = None
    """The texts that end a written answer. Default: [by the answers](scores.md#written-answers)."""
    max_tokens: Annotated[Count, Field(le=2**15)] | None = None
    """The most tokens in a written answer. Default: [by the answers](scores.md#written-answers)."""
    chat: bool | None = None
    """Whether prompts go through the chat template. Default: a file's do, if the model has learnt one."""
    ignore: Texts | None = None
    """Fields that are not to be scored."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if bool(self.path) == bool(self.lm_eval):
            raise Conflict((), "a task needs either a path or lm_eval")
        for key in (*QUESTION_KEYS, *WRITING_KEYS):
            if getattr(self, key) is None:
                continue
            if self.lm_eval and key not in ("chat", "max_tokens"):
                raise Conflict(key, "lm-eval's own task says how its records are read")
            if self.column or self.template:
                raise Conflict(key, "it is for questions, and column and template make a corpus")
        for_writing = [key for key in WRITING_KEYS if getattr(self, key) is not None]
        for_likelihoods = [key for key in _LIKELIHOOD_KEYS if getattr(self, key)]
        if for_writing and for_likelihoods:
            raise Conflict(for_writing[0], f"it is for written answers, and {for_likelihoods[0]} is not")
        if self.choices and (self.contexts or self.continuation):
            raise Conflict("choices", "give choices or a continuation, not both")
        self.name = task_name(self.name or _stem_of(self.path or self.lm_eval or ""))
        return self


def _stem_of(path: str) -> str:
    """A glob goes by its folder."""
    plain_parts = [part for part in PurePosixPath(path).parts if not re.search(r"[*?]", part)]
    return without_extension(plain_parts[-1]) if plain_parts else ""


def without_extension(name: str) -> str:
    return re.sub(r"\.\w+$", "", re.sub(r"\.(gz|zst|bz2)$", "", name))


def task_name(text: str) -> str:
    """A slash would end the name inside that of a curve."""
    return (text or "task").replace("/", "_")[:80]


def _word_or_path(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    is_of_lm_eval = BENCHMARK_NAME.fullmatch(value) or value.endswith((".yaml", ".yml"))
    return {"lm_eval" if is_of_lm_eval else "path": value}


TaskOrName = Annotated[Task, BeforeValidator(_word_or_path, json_schema_input_type=Task | str)]


class Scored(Section):
    tasks: Annotated[list[TaskOrName], Field(min_length=1, max_length=MAX_TASKS)]
    """Files, folders or globs, or names of lm-eval's tasks."""
    limit: Count | None = None
    """Only the first so many items of each."""
    shots: Annotated[Whole, Field(le=MAX_SHOTS)] | None = None
    """Solved examples before each item. Default: none, or as lm-eval's task says."""
    seed: Whole = DEFAULT_SEED
    """It draws those examples."""
    context: Annotated[Count, Field(le=2**20)] = DEFAULT_CONTEXT
    """The most tokens that the model sees at once, if it has as many positions."""

    @model_validator(mode="after")
    def _check_names(self) -> Self:
        names = [task.name for task in self.tasks]
        for index, name in enumerate(names):
            if name in names[:index]:
                raise Conflict(("tasks", index), f'two tasks are named "{name}"')
        return self

    def label_of(self, name: str) -> str:
        settings = [
            self.shots is not None and f"{self.shots}-shot",
            self.shots != 0 and self.seed != DEFAULT_SEED and f"seed-{self.seed}",
            self.limit and f"first-{self.limit}",
            self.context != DEFAULT_CONTEXT and f"context-{self.context}",
        ]
        return ",".join([name, *(each for each in settings if isinstance(each, str))])


class Eval(Scored):
    every: Count | None = None
    """Steps between scores. The last step is always scored. Default: about a tenth of the run."""


class Subject(Section):
    name: Annotated[Text, Names.MODEL]
    """A folder, a Hub id, or `run:ID`."""


def subject_of(name: str) -> Subject:
    try:
        return Subject(name=name)
    except ValidationError as error:
        raise BadInput(f"model: {error.errors()[0]['msg'].removeprefix('Value error, ')}") from None


class Evaluation(Scored):
    name: Name = "eval"
    priority: Literal["low", "normal", "high"] = "normal"
    models: Annotated[list[Subject], Field(min_length=1, max_length=MAX_MODELS)]
    steps: Annotated[
        Literal["newest", "best", "all"] | Annotated[list[Whole], Field(min_length=1, max_length=MAX_MODELS)],
        expect('"newest", "best", "all" or a list of steps'),
    ] = "newest"
    cpu: bool = False
    """It takes cores, even where there are GPUs."""

    def to_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", exclude_none=True)
