"""From files to a spec that is known to be valid, with an account of every key."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from raytrain.errors import BadInput, SpecError
from raytrain.importers import nanotron, neox
from raytrain.importers.config import Config, Group, Verdict
from raytrain.importers.draft import SpecDraft
from raytrain.importers.reading import Pairs, read_documents
from raytrain.importers.text import printable
from raytrain.importers.writing import report_text, spec_text
from raytrain.spec import Spec, parse_spec
from raytrain.spec.loading import MAX_SPEC_BYTES

_NANOTRON_SECTIONS = {"model", "tokens", "parallelism", "general", "data_stages"}
_NEOX_KEYS = {"num_layers", "train_iters", "train_micro_batch_size_per_gpu", "data_path", "vocab_file"}


@dataclass(frozen=True)
class Imported:
    trainer: str
    values: dict[str, Any]  # what `text` holds
    text: str
    spec: Spec
    verdicts: list[Verdict]
    warnings: list[str]

    def group(self, group: Group) -> list[Verdict]:
        return [each for each in self.verdicts if each.group == group]

    @property
    def report(self) -> str:
        return report_text(self.verdicts, self.warnings)


def import_configs(paths: Sequence[str | os.PathLike[str]], workers: int = 1) -> Imported:
    """The files are merged, and a later one wins."""
    documents = [document for path in paths for document in read_documents(Path(path))]
    is_nanotron = _is_nanotron(documents)
    trainer, convert = ("nanotron", nanotron.convert) if is_nanotron else ("GPT-NeoX", neox.convert)
    draft = SpecDraft(Config(documents, hyphens_are_underscores=not is_nanotron), workers)
    convert(draft)
    draft.set("resources.workers", workers)
    values = draft.nested()
    verdicts = draft.config.verdicts()
    try:
        spec = parse_spec(values)
    except SpecError as error:
        problems = (printable(f"the imported spec would be invalid: {each}") for each in error.problems)
        raise BadInput("\n".join(problems)) from None
    values = _in_order(values, spec.to_json())
    text = spec_text(values, draft.comments, trainer, verdicts)
    if len(text) > MAX_SPEC_BYTES:
        raise BadInput(f"the imported spec would be over {MAX_SPEC_BYTES // 1024} KiB, the limit of a spec")
    warnings = [*map(printable, draft.config.repetitions()), *draft.warnings]
    return Imported(trainer, values, text, spec, verdicts, warnings)


def _in_order(values: dict[str, Any], resolved: dict[str, Any]) -> dict[str, Any]:
    """That of the schema, as `plan` shows it."""
    return {
        name: _in_order(values[name], inner) if isinstance(inner, dict) else values[name]
        for name, inner in resolved.items()
        if name in values
    }


def _is_nanotron(documents: list[Pairs]) -> bool:
    """By the keys alone: a comment or a file's name can say anything."""
    names = [{pair.name.replace("-", "_") for pair in document.pairs} for document in documents]
    is_nanotron = any(each & _NANOTRON_SECTIONS and not each & _NEOX_KEYS for each in names)
    if is_nanotron and any(each & _NEOX_KEYS for each in names):
        raise BadInput("these are configs of both GPT-NeoX and nanotron; import one recipe at a time")
    return is_nanotron
