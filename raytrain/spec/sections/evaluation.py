"""The `eval` section, and the spec of a job that scores other models."""

import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from raytrain.spec.sections.sources import Source
from raytrain.spec.traits import Names
from raytrain.spec.values import Conflict, Count, Name, Section, Text, Whole, expect

MAX_TASKS, MAX_MODELS, MAX_SHOTS = 100, 1000, 100
DEFAULT_SEED, DEFAULT_CONTEXT = 1234, 4096  # the seed is lm-eval's
BENCHMARK_NAME = re.compile(r"[\w-]+", re.ASCII)


class Task(Source):
    lm_eval: Annotated[Text | None, Names.BENCHMARK] = None
    """Or: a task or a group of lm-eval, such as `hellaswag`, or its YAML file. It needs the extra `eval`."""

    @model_validator(mode="after")
    def _check_kind(self) -> Self:
        if bool(self.path) == bool(self.lm_eval) or self.hub or self.builtin:
            raise Conflict((), "a task needs either a path or lm_eval")
        if re.match(r"\w+://[^/]*[@?:]", self.path or ""):
            raise Conflict("path", "a URL takes no password and no options")
        for_training = {
            "weight",
            "prompt",
            "completion",
            "examples",
            "shuffle_window",
            "subset",
            "split",
            "revision",
        }
        for key in sorted(for_training & self.model_fields_set):
            raise Conflict(key, "a task does not take this")
        stem = PurePosixPath(self.path or self.lm_eval or "").name
        stem = re.sub(r"\.\w+$", "", re.sub(r"\.(gz|zst|bz2)$", "", stem))
        self.name = (self.name or stem or "task").replace("/", "_")[:80]
        return self


def _word_or_path(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    is_of_lm_eval = BENCHMARK_NAME.fullmatch(value) or value.endswith((".yaml", ".yml"))
    return {"lm_eval" if is_of_lm_eval else "path": value}


class Scored(Section):
    tasks: Annotated[
        list[Annotated[Task, BeforeValidator(_word_or_path, json_schema_input_type=Task | str)]],
        Field(min_length=1, max_length=MAX_TASKS),
    ]
    """Files, or names of lm-eval's tasks. A file takes the keys of a source that say how it is read."""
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

    def label_of(self, task: Task) -> str:
        settings = [
            self.shots is not None and f"{self.shots}-shot",
            self.shots != 0 and self.seed != DEFAULT_SEED and f"seed-{self.seed}",
            self.limit and f"first-{self.limit}",
            self.context != DEFAULT_CONTEXT and f"context-{self.context}",
        ]
        return ",".join([task.name, *(each for each in settings if isinstance(each, str))])


class Eval(Scored):
    every: Count | None = None
    """Steps between scores. The last step is always scored. Default: about a tenth of the run."""


class Subject(Section):
    name: Annotated[Text, Names.MODEL]
    """A folder, a Hub id, or `run:ID`."""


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
