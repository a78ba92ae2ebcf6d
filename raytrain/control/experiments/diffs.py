"""How two runs differ: in their specs, in what made them, and in their code."""

import difflib
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from raytrain.control.accounts.privacy import Viewer
from raytrain.control.models import provenance
from raytrain.control.runs.code import files_of
from raytrain.errors import NotFound
from raytrain.home import Home
from raytrain.store import Store
from raytrain.types.commands import CodeFiles
from raytrain.types.provenance import Diff, FileChange, Provenance, SettingChange, Side
from raytrain.types.runs import COMMAND, Run
from raytrain.utils.formatting import some_of

MAX_LINES = 20_000  # of a file that is compared line by line, which may take quadratic time
# The first two stand in the heading. The others are hashes and paths of the code, which is shown itself.
_NOT_SETTINGS = ("name", "note", "code", "snapshot")


def diff_of(home: Home, store: Store, seen: Viewer, first: str, second: str) -> Diff:
    """Somebody else's run has its masks here too, and its code is left out."""
    runs = seen.runs([store.views.get(first), store.views.get(second)])
    settings = [_settings_of(seen, run) for run in runs]
    facts = [_facts_of(seen.provenance(run.id, provenance.of(home, store, run.id))) for run in runs]
    # A fact that only one run has is unknown for the other, which is no difference.
    known = [{key: own[key] for key in own if all(key in each for each in facts)} for own in facts]
    files, notes = _code_changes(home, store, runs)
    return Diff(
        a=Side(runs[0].id, runs[0].name),
        b=Side(runs[1].id, runs[1].name),
        settings=_changes(*settings),
        provenance=_changes(*known),
        files=files,
        notes=notes,
    )


def _settings_of(seen: Viewer, run: Run) -> dict[str, Any]:
    values = seen.submitted_spec(run.id, as_written=False)
    values = {key: value for key, value in values.items() if key not in _NOT_SETTINGS}
    if "command" in values:
        values["command"] = shlex.join(values["command"])
    return dict(_flattened("", values))


def _flattened(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    is_list_of_sections = isinstance(value, list) and any(isinstance(each, dict) for each in value)
    if isinstance(value, dict) or is_list_of_sections:
        for name, inner in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _flattened(f"{key}.{name}" if key else str(name), inner)
    elif value != []:
        yield key, value


def _facts_of(made_by: Provenance) -> dict[str, Any]:
    facts: dict[str, Any] = {"tokenizer": made_by.tokenizer, "base model": made_by.base_model}
    if made_by.commit:
        facts["commit"] = made_by.commit[:12] + ", with changes" * bool(made_by.is_dirty)
    counts = Counter[str]()
    for source in made_by.sources:
        counts[source.use] += 1
        facts[f"{source.use} data {counts[source.use]}"] = source.hash[:24]
    if made_by.environments:
        facts["device"] = made_by.environments[-1].device
        facts |= made_by.environments[-1].versions
    return {key: value for key, value in (facts | made_by.libraries).items() if value}


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> list[SettingChange]:
    keys = dict.fromkeys([*before, *after])
    return [
        SettingChange(key, before.get(key), after.get(key))
        for key in keys
        if before.get(key) != after.get(key)
    ]


def _code_changes(home: Home, store: Store, runs: list[Run]) -> tuple[list[FileChange], list[str]]:
    for run in runs:
        if run.is_redacted:
            return [], [f"The code is not compared: that of {run.id} is for {run.owner} and the admins."]
    sides = []
    notes = []
    for run in runs:
        try:
            sides.append(files_of(home, store, run.id))
        except NotFound as error:
            if run.kind == COMMAND:  # Its code is unknown, whereas a spec without any has none.
                return [], [f"The code is not compared: {error}."]
            sides.append(CodeFiles({}, {}))
        record = store.command_records.summary(run.id)
        notes += [f"{run.id}: {note}" for note in record.notes] if record else []
    before, after = sides
    names = sorted(before.files.keys() | after.files.keys())
    changes = [
        _file_change(name, before.files.get(name), after.files.get(name))
        for name in names
        if before.files.get(name) != after.files.get(name)
    ]
    others = sorted((before.diffs.keys() | after.diffs.keys()).difference(names))
    others = [name for name in others if before.diffs.get(name) != after.diffs.get(name)]
    if others:
        notes.append(
            f"Their uncommitted changes differ in {some_of(others)}: `raytrain code RUN --diff` has them."
        )
    return changes, notes


def _file_change(name: str, before: bytes | None, after: bytes | None) -> FileChange:
    old_name = "/dev/null" if before is None else f"a/{name}"
    new_name = "/dev/null" if after is None else f"b/{name}"
    old = _lines(before)
    new = _lines(after)
    if max(len(old), len(new)) > MAX_LINES or old == new:
        patch = f"Files {old_name} and {new_name} differ\n"
    else:
        lines = difflib.unified_diff(old, new, old_name, new_name)
        patch = "".join(
            each if each.endswith("\n") else f"{each}\n\\ No newline at end of file\n" for each in lines
        )
    if before is None:
        return FileChange(name, "added", patch)
    return FileChange(name, "removed" if after is None else "changed", patch)


def _lines(content: bytes | None) -> list[str]:
    return [line.decode(errors="replace") for line in (content or b"").splitlines(keepends=True)]
