"""A pipeline is a file with several specs, its stages, which name each other. It needs no service."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from graphlib import CycleError, TopologicalSorter
from pathlib import Path
from typing import Any

from raytrain.errors import BadInput, Problem, SpecError
from raytrain.spec import Spec, SpecFile
from raytrain.spec.loading import (
    Origins,
    anchor_paths,
    overridden,
    parse_evaluation,
    parse_submitted_spec,
    read_mappings,
)
from raytrain.spec.sections.evaluation import Evaluation
from raytrain.spec.sections.references import RUN_PREFIX, RunReference, models_named
from raytrain.spec.traits import Setting
from raytrain.utils.formatting import some_of

MAX_STAGES = 100
EVERY_STAGE = "*"
_LABELS = ("name", "project", "tags")  # of a sweep
StageSpec = Spec | Evaluation
PipelineSource = str | os.PathLike[str] | Sequence[Mapping[str, Any]]


@dataclass(frozen=True)
class LoadedStage:
    spec: StageSpec
    origins: Origins
    written: dict[str, Any]  # with the overrides, and without any default


def is_a_pipeline(source: object) -> bool:
    if isinstance(source, str | os.PathLike):
        # A pipe can be read only once, so it is left to be read as one spec.
        return Path(source).is_file() and len(read_mappings(Path(source))) > 1
    return isinstance(source, Sequence)


def load_stages(source: PipelineSource, overrides: Sequence[str] = ()) -> list[LoadedStage]:
    """Each comes after those that it names. An override is `STAGE:KEY=VALUE`."""
    documents, folder = _documents_of(source)
    names = [str(values["name"]) for values, _ in documents]
    addressed = [_split_override(override, documents) for override in overrides]
    stages = []
    for name, (values, origins) in zip(names, documents, strict=True):
        own = [override for targets, override in addressed if name in targets]
        values = overridden(values, own, origins)
        if str(values["name"]) != name:
            raise BadInput(f'other stages go by the name "{name}", so no override may change it')
        with origins.tracing():
            spec = parse_stage(values)
        for setting in models_named(spec):  # A stage's name counts before a folder that has it.
            reference = RunReference.parse(setting.value)
            if reference.name in names:
                setting.set(str(reference))
        anchor_paths(spec, folder, origins)
        stages.append(LoadedStage(spec, origins, values))
    with tracing(stages):
        return [stages[index] for index in order_of([stage.spec for stage in stages])]


def _documents_of(source: PipelineSource) -> tuple[list[tuple[dict[str, Any], Origins]], Path]:
    if isinstance(source, str | os.PathLike):
        documents = read_mappings(Path(source))
        folder = Path(source).absolute().parent
    else:
        documents = [(dict(values), Origins("")) for values in source]
        folder = Path.cwd()
    if not 0 < len(documents) <= MAX_STAGES:
        raise BadInput(f"a pipeline has 1 to {MAX_STAGES} stages")
    for values, origins in documents:
        if not isinstance(values.get("name"), str | int):
            with origins.tracing():
                raise SpecError.at(("name",), "each stage needs a name")
    return documents, folder


def _split_override(
    override: str, documents: Sequence[tuple[dict[str, Any], Origins]]
) -> tuple[list[str], str]:
    """The stages that an override is for, and the override without their name.

    It needs no name if only one stage has the section that it changes.
    """
    names = [str(values["name"]) for values, _ in documents]
    stage, colon, _ = override.partition("=")[0].rpartition(":")
    rest = override.removeprefix(stage + colon)
    section = rest.partition("=")[0].partition(".")[0].strip()
    if stage == EVERY_STAGE:
        takes_it = section in Evaluation.model_fields
        return [str(each["name"]) for each, _ in documents if takes_it or not is_an_evaluation(each)], rest
    if colon:
        if stage not in names:
            raise BadInput(f'override "{override}": no stage has that name. They are {some_of(names)}')
        return [stage], rest
    having = [str(values["name"]) for values, _ in documents if section in values]
    if len(having) != 1:
        raise BadInput(
            f'override "{override}": say which stage it is for, as in {(having or names)[-1]}:{override}, '
            f"or {EVERY_STAGE}:{override} for all. The stages are {some_of(names)}"
        )
    return having, override


def is_an_evaluation(values: Mapping[str, Any]) -> bool:
    return "models" in values or "tasks" in values


def parse_stage(values: dict[str, Any]) -> StageSpec:
    if not is_an_evaluation(values):
        return parse_submitted_spec(values)
    as_lists = {key: [values[key]] for key in ("models", "tasks") if isinstance(values.get(key), str)}
    values = values | as_lists
    if isinstance(values.get("models"), list):
        values["models"] = [each if isinstance(each, dict) else {"name": each} for each in values["models"]]
    try:
        return parse_evaluation(values)
    except SpecError:
        raise
    except BadInput as error:
        raise SpecError([Problem((), str(error))]) from None


def stages_named(spec: StageSpec, names: Sequence[str]) -> list[Setting]:
    """The keys in which it names one of these stages."""
    in_runs = (each for each in models_named(spec) if each.value.startswith(RUN_PREFIX))
    return [each for each in in_runs if RunReference.parse(each.value).name in names]


def order_of(specs: Sequence[StageSpec]) -> list[int]:
    """The stages' places in the list, so that each comes after those that it names."""
    names = [spec.name for spec in specs]
    needs: dict[int, list[int]] = {}
    for index, spec in enumerate(specs):
        with blaming_stage(spec.name):
            if spec.name in names[:index]:
                raise SpecError.at(("name",), "two stages have this name")
            needs[index] = [_stage_in(setting, spec, specs) for setting in stages_named(spec, names)]
    try:
        TopologicalSorter(needs).prepare()
    except CycleError as error:
        circle = [names[index] for index in reversed(error.args[1])]
        with blaming_stage(circle[0]):
            key = stages_named(specs[names.index(circle[0])], circle[1:2])[0].key
            raise SpecError.at(key, f"the stages wait in a circle: {' needs '.join(circle)}") from None
    order: list[int] = []
    while len(order) < len(specs):  # The file's own order is kept wherever it can be.
        order.append(next(each for each in needs if each not in order and set(needs[each]) <= set(order)))
    return order


def _stage_in(setting: Setting, spec: StageSpec, specs: Sequence[StageSpec]) -> int:
    reference = RunReference.parse(setting.value)
    index = [each.name for each in specs].index(reference.name)
    if isinstance(specs[index], Evaluation):
        raise SpecError.at(setting.key, f"the stage {reference.name} only scores, so it has no model")
    if isinstance(spec, Evaluation) and reference.at:
        raise SpecError.at(setting.key, "give the stage's name alone, and choose its steps with `steps`")
    if reference.has_a_step:
        raise SpecError.at(setting.key, f"a stage gives its end, or its best step as {reference.name}@best")
    return index


class SweptStage:
    """The stage of a pipeline that a sweep varies. Without any key, it is the last that trains."""

    def __init__(self, source: PipelineSource, axes: Mapping[str, Any]) -> None:
        self._source = source
        documents, _ = _documents_of(source)
        stages = load_stages(source)
        self.axes = {str(key).rpartition(":")[2]: values for key, values in axes.items()}
        keys = [str(key) for key in axes if key not in _LABELS]
        varied = {name for key in keys for name in _split_override(f"{key}=", documents)[0]}
        trained = [stage.spec.name for stage in stages if isinstance(stage.spec, Spec)]
        if len(varied) > 1 or not trained or not varied <= set(trained):
            raise BadInput(
                f"a sweep varies one stage that trains, and not {some_of(sorted(varied)) or 'none'}"
            )
        self._name = varied.pop() if varied else trained[-1]
        self._stages = stages
        self._needed: set[str] = set()

    def load(self, overrides: list[str]) -> SpecFile:
        """One member. Its keys may name other stages than the file does, such as another teacher."""
        renaming = [each for each in overrides if each.startswith("name=")]
        addressed = [f"{self._name}:{each}" for each in overrides if each not in renaming]
        (stage,) = (each for each in load_stages(self._source, addressed) if each.spec.name == self._name)
        assert isinstance(stage.spec, Spec)
        self._note_needs(stage)
        for override in renaming:
            stage.spec.name = override.removeprefix("name=")
        return SpecFile(stage.spec, stage.origins, stage.written)

    def _note_needs(self, stage: LoadedStage) -> None:
        by_name = {each.spec.name: each for each in self._stages}
        for setting in stages_named(stage.spec, list(by_name)):
            name = RunReference.parse(setting.value).name
            if name not in self._needed:
                self._needed.add(name)
                self._note_needs(by_name[name])

    @property
    def earlier(self) -> list[LoadedStage]:
        """The stages that the members which were loaded need."""
        return [stage for stage in self._stages if stage.spec.name in self._needed]

    @property
    def left_out(self) -> list[str]:
        return [each.spec.name for each in self._stages if each.spec.name not in {self._name, *self._needed}]


@contextmanager
def blaming_stage(name: str) -> Iterator[None]:
    """A refusal from inside names the stage, in its message and as the first part of its key."""
    try:
        yield
    except SpecError as error:
        problems = error.problems
        raise SpecError(
            [Problem((name, *each.key), f"stage {name}: {each.message}") for each in problems]
        ) from None
    except BadInput as error:
        raise type(error)(f"stage {name}: {error}") from None


@contextmanager
def tracing(stages: Sequence[LoadedStage]) -> Iterator[None]:
    """Adds the file and the line to a refusal that `blaming_stage` has passed, also in the service."""
    origins = {stage.spec.name: stage.origins for stage in stages}

    def placed(problem: Problem) -> Problem:
        if not problem.key or not problem.message.startswith(f"stage {problem.key[0]}: "):
            return problem
        return replace(problem, place=origins[str(problem.key[0])].place(problem.key[1:]))

    try:
        yield
    except SpecError as error:
        raise SpecError(list(map(placed, error.problems))) from None
