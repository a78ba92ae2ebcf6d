"""From a file and its overrides to a resolved spec, keeping track of where each value came from."""

import glob
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from raytrain.errors import BadInput, Key, Problem, SpecError, dotted
from raytrain.spec.overrides import parse_override, with_override
from raytrain.spec.problems import problems_of
from raytrain.spec.schema import Spec
from raytrain.spec.sections.evaluation import BENCHMARK_NAME, Evaluation
from raytrain.spec.sections.sources import BUILT_IN_TOKENIZERS
from raytrain.spec.traits import Names, settings_of
from raytrain.spec.values import MAX_NAME_LENGTH
from raytrain.spec.yaml_text import MAX_DEPTH, YamlError, read_documents

MAX_SPEC_BYTES = 256 * 1024
BLANK_LABEL = "it has only white space, so nobody could see it"
# Where a run's spec, or an evaluation's, lists sources. A task is a source too.
_SOURCE_LISTS = (("data", "sources"), ("data", "validation"), ("data", "test"), ("eval", "tasks"), ("tasks",))


@dataclass
class Origins:
    file: str
    lines: dict[Key, int] = field(default_factory=dict)
    overrides: dict[Key, str] = field(default_factory=dict)
    first_line: int = 1  # of its document

    def place(self, key: Key) -> str:
        prefixes = [key[:length] for length in range(len(key), 0, -1)]
        for prefix in prefixes:
            if prefix in self.overrides:
                return f'override "{self.overrides[prefix]}"'
        if key and key not in self.lines:
            for changed, text in self.overrides.items():
                if changed[: len(key)] == key:
                    return f'override "{text}"'
        line = next((self.lines[prefix] for prefix in prefixes if prefix in self.lines), self.first_line)
        return f"{self.file}:{line}" if self.file else ""

    @contextmanager
    def tracing(self) -> Iterator[None]:
        """Add the file and line to any spec error from inside, the service's included."""
        try:
            yield
        except SpecError as error:
            raise SpecError(
                [replace(p, place=p.place or self.place(p.key)) for p in error.problems]
            ) from None


@dataclass(frozen=True)
class SpecFile:
    spec: Spec
    origins: Origins
    written: dict[str, Any]  # with the overrides, and without any default


def parse_spec(values: Any) -> Spec:
    try:
        return Spec.model_validate(as_unicode(values))
    except ValidationError as error:
        raise SpecError(problems_of(error)) from None


def parse_submitted_spec(values: Any) -> Spec:
    """Parses a spec that comes from a user. `parse_spec` also accepts what only stored specs may have."""
    refuse_preparation_key(values)
    spec = parse_spec(values)
    refuse_rising_decay(spec)
    labels: dict[str, Sequence[str | None]] = {
        "name": [spec.name],
        "project": [spec.project],
        "tags": spec.tags or [],
    }
    for key, texts in labels.items():
        if any(text and text.isspace() for text in texts):
            raise SpecError.at((key,), BLANK_LABEL)
    return spec


def refuse_rising_decay(spec: Spec) -> None:
    """A floor above the peak would train at a higher rate than the one that was asked for."""
    if spec.schedule.kind == "constant" or "lr" not in spec.optimizer.model_fields_set:
        return
    for name in ("min_lr", "decay_to"):
        floor = getattr(spec.schedule, name)
        if name in spec.schedule.model_fields_set and (floor or 0) > spec.optimizer.lr:
            raise SpecError.at(
                ("schedule", name),
                f"{floor:g} is above optimizer.lr, {spec.optimizer.lr:g}, so the rate would rise "
                "instead of decaying: lower it, or leave it out",
            )


def refuse_preparation_key(values: Any) -> None:
    for key, source in _sources_in(values):
        if source.get("preparation") is not None:
            raise SpecError.at(
                (*key, "preparation"),
                "this key is no longer supported: remove it. A new run reads its data by the newest rules, "
                "and a fork keeps the rules of its parent",
            )


def without_preparation_key(values: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy of a stored spec that a user can submit. The run's data plan keeps the version."""
    values = deepcopy(values)
    for _, source in _sources_in(values):
        source.pop("preparation", None)
    return values


def _sources_in(values: Any) -> Iterator[tuple[Key, dict[str, Any]]]:
    """Yields each source that is a mapping, with its key. The values need not be a valid spec."""
    for key in _SOURCE_LISTS:
        sources = values
        for name in key:
            sources = sources.get(name) if isinstance(sources, dict) else None
        if not isinstance(sources, list | tuple):
            continue
        for index, source in enumerate(sources):
            if isinstance(source, dict):
                yield (*key, index), source


def parse_evaluation(values: Any) -> Evaluation:
    try:
        return Evaluation.model_validate(as_unicode(values))
    except ValidationError as error:
        causes = (
            f"{dotted(each['loc'][:2])}: {each['msg'].removeprefix('Value error, ')}"
            for each in error.errors()
        )
        raise BadInput("; ".join(islice(causes, 5))[:2000]) from None


def as_unicode(value: Any, key: Key = ()) -> Any:
    """Joins the two escapes in which JSON writes an emoji. Half of such a pair is no text."""
    if len(key) > MAX_DEPTH:
        raise SpecError.at(key[:2], "is nested too deeply")
    if isinstance(value, dict):
        names = [as_unicode(name, key) for name in value]
        return {
            name: as_unicode(inner, (*key, name)) for name, inner in zip(names, value.values(), strict=True)
        }
    if isinstance(value, list):
        return [as_unicode(inner, (*key, index)) for index, inner in enumerate(value)]
    try:
        return value.encode("utf-16", "surrogatepass").decode("utf-16") if isinstance(value, str) else value
    except UnicodeDecodeError:
        raise SpecError.at(key, "is not valid Unicode text") from None


def load_spec(source: str | os.PathLike[str] | Mapping[str, Any], overrides: Sequence[str] = ()) -> SpecFile:
    """Paths are relative to the spec's file; in a mapping, to the working folder."""
    if isinstance(source, Mapping):
        values = dict(source)
        origins = Origins("spec")
        folder = Path.cwd()
    else:
        values, origins = read_mapping(
            Path(source), "data.sources and train.steps. `raytrain init` writes one"
        )
        folder = Path(source).absolute().parent
        if values.get("name") is None:
            values["name"] = Path(source).stem[:MAX_NAME_LENGTH]
    values = overridden(values, overrides, origins)
    with origins.tracing():
        spec = parse_submitted_spec(values)
    anchor_paths(spec, folder, origins)
    return SpecFile(spec, origins, values)


def overridden(values: dict[str, Any], overrides: Sequence[str], origins: Origins) -> dict[str, Any]:
    for override in overrides:
        key, value = parse_override(override)
        origins.overrides[key] = override
        try:
            values = with_override(values, key, value)
        except ValueError as error:
            raise SpecError([Problem(key, str(error), origins.place(key))]) from None
    return values


def read_mapping(path: Path, needs: str) -> tuple[dict[str, Any], Origins]:
    return mapping_in(_text_of(path), str(path), needs)


def read_mappings(path: Path) -> list[tuple[dict[str, Any], Origins]]:
    """One for each YAML document."""
    return _mappings_in(_text_of(path), str(path))


def _text_of(path: Path) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(MAX_SPEC_BYTES + 1)
    except OSError as error:
        raise _refusal(f"cannot read the spec: {error.strerror}", str(path), None) from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise _refusal("not UTF-8 text: save the file as UTF-8", str(path), line) from None


def mapping_in(text: str, file: str, needs: str) -> tuple[dict[str, Any], Origins]:
    mappings = _mappings_in(text, file)
    if not mappings:
        raise _refusal(f"the file is empty: it needs {needs}", file)
    if len(mappings) > 1:
        message = "a second stage begins here, and this takes one. `raytrain submit` takes several"
        raise _refusal(message, file, mappings[1][1].first_line)
    return mappings[0]


def _mappings_in(text: str, file: str) -> list[tuple[dict[str, Any], Origins]]:
    if len(text) > MAX_SPEC_BYTES:
        raise _refusal(f"a spec is {MAX_SPEC_BYTES // 1024} KiB at most", file)
    try:
        documents = read_documents(text)
    except YamlError as error:
        raise _refusal(str(error), file, error.line) from None
    mappings = []
    for values, lines in documents:
        first_line = lines.pop(()) if len(documents) > 1 else 1
        if not isinstance(values, dict):
            raise _refusal("expected keys and values, such as `train: {steps: 100}`", file, first_line)
        mappings.append((values, Origins(file, lines, first_line=first_line)))
    return mappings


def _refusal(message: str, file: str, line: int | None = 1) -> SpecError:
    return SpecError([Problem((), message, f"{file}:{line}" if line else file)])


def anchor_paths(spec: Spec | Evaluation, folder: Path, origins: Origins) -> None:
    def anchored(path: str, key: Key) -> str:
        given = Path(os.path.expanduser(path))  # noqa: PTH111  (Path.expanduser raises on ~nobody)
        bases = [folder]
        # The shell completes a typed path from the working folder, so an override may mean that.
        if _is_overridden(key, origins):
            bases.append(Path.cwd())
        matching = (base for base in bases if _matches_something(base, str(given)))
        return os.path.normpath(next(matching, folder).resolve() / given)

    # With `code`, a function is one of the service's copy, unless an override names one on this machine.
    has_stored_code = isinstance(spec, Spec) and spec.code
    for setting in settings_of(spec):
        name = setting.value
        key = setting.key
        match setting.names:
            case Names.DATA if "://" not in name:
                setting.set(anchored(name, key))
            case Names.KILL_SWITCH | Names.OUTPUT:
                setting.set(anchored(name, key))
            case Names.BENCHMARK if not BENCHMARK_NAME.fullmatch(name):
                setting.set(anchored(name, key))
            case Names.CODE if not has_stored_code or _is_overridden(key, origins):
                file, _, function = name.rpartition(":")
                setting.set(f"{anchored(file, key)}:{function}")
            case Names.TOKENIZER if name in BUILT_IN_TOKENIZERS:
                pass
            case Names.TOKENIZER | Names.MODEL:  # unless it is a Hub id or a run
                local = anchored(name, key)
                if os.path.lexists(local) or name.startswith((".", "~")) or name.endswith((".json", "/")):
                    setting.set(local)


def _is_overridden(key: Key, origins: Origins) -> bool:
    return any(key[: len(changed)] == changed for changed in origins.overrides)


def _matches_something(base: Path, pattern: str) -> bool:
    if any(os.path.lexists(f"{base / pattern}{suffix}") for suffix in ("", ".idx")):
        return True
    return next(glob.iglob(pattern, root_dir=base, recursive=True), None) is not None  # noqa: PTH207
