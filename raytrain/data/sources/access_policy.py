"""What a member's spec may reach: their own uploads, and what the admin allows."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from raytrain.errors import BadInput, DataError, Problem, SpecError, dotted
from raytrain.spec import Spec
from raytrain.spec.sections.evaluation import BENCHMARK_NAME, Evaluation, Subject
from raytrain.spec.sections.objectives import TEACHER_KEY
from raytrain.spec.sections.sources import BUILT_IN_TOKENIZERS
from raytrain.spec.traits import Names, Setting, naming, settings_of

HUB = "hub:"
WANDB = "wandb"
LM_EVAL = "lm-eval"
_HUB_ID = r"[\w*][\w.*-]*(/[\w*][\w.*-]*)?(@[\w./*-]+)?"
_HINT = "Members may use their own uploads, and what `raytrain settings --allow` lists"


def checked_allowance(entry: str) -> str:
    """A folder, an s3:// prefix, `hub:` with an id or a pattern, `wandb` or `lm-eval`."""
    if entry in (WANDB, LM_EVAL) or re.fullmatch(f"{HUB}{_HUB_ID}", entry, re.ASCII):
        return entry
    if re.fullmatch(r"s3://[\w.-]+(/[^*?[\0]*)?", entry):
        return entry.rstrip("/")
    if entry.startswith("/") and "\0" not in entry:
        return os.path.normpath(entry)
    raise BadInput(
        f'"{entry}" is none of: an absolute folder, s3://BUCKET/PREFIX, hub:ORG/NAME, hub:ORG/*, '
        "wandb, lm-eval"
    )


@dataclass(frozen=True)
class AccessPolicy:
    allowed: Sequence[str]
    bundles: Sequence[Path]  # the member's own. The service made every link in them
    closed: Path  # the home, also where an allowed folder holds it

    def may_read(self, path: str) -> bool:
        """Through any links, as they are now."""
        if ".." in path.split("/"):
            return False
        if path.startswith("s3://"):
            return any(f"{path}/".startswith(f"{each}/") for each in self.allowed if each.startswith("s3://"))
        if any(map(Path(path).is_relative_to, self.bundles)):
            return True
        real = Path(os.path.realpath(path))
        folders = (os.path.realpath(each) for each in self.allowed if each.startswith("/"))
        return (
            path.startswith("/")
            and not real.is_relative_to(self.closed)
            and any(map(real.is_relative_to, folders))
        )

    def require(self, path: str, place: str) -> None:
        """`place` is what the spec names. Where a link leads is not told."""
        if not self.may_read(path):
            raise DataError(f"{place} is or leads outside what you may read. {_HINT}")

    def require_folders(self, spec: Spec | Evaluation | Subject) -> None:
        """Those of its tokenizer and its model, whose files lie side by side."""
        for name in (each.value for each in naming(spec, Names.TOKENIZER, Names.MODEL)):
            if not name.startswith("/"):
                continue
            self.require(name, name)
            folder = Path(name).parent if Path(name).name == "tokenizer.json" else Path(name)
            for path in folder.iterdir() if folder.is_dir() else ():
                self.require(str(path), name)

    def check(self, spec: Spec | Evaluation | Subject) -> None:
        """By names alone, so that a refusal tells nothing of what exists. Listing checks each file."""
        refused = [(each.key, what) for each in settings_of(spec) if (what := self._refusal(spec, each))]
        if isinstance(spec, Spec) and spec.logging.wandb and WANDB not in self.allowed:
            refused.append((("logging", "wandb"), "the service's W&B account"))
        if refused:
            raise SpecError(
                [Problem(key, f"{dotted(key)}: {what} is not allowed. {_HINT}") for key, what in refused[:20]]
            )

    def _refusal(self, spec: Spec | Evaluation | Subject, setting: Setting) -> str | None:
        """What is not allowed. Text that does not declare what it names may be a path, so it is refused."""
        name = setting.value
        match setting.names:
            case Names.NOTHING | Names.RUN | Names.CODE:  # admission checks a run's owner, and code's folder
                return None
            case Names.DATA:
                return None if self.may_read(name) else str(name)
            case Names.DATASET:
                name += f"@{setting.section.revision}" if setting.section.revision else ""
                return None if self._may_download(name) else str(name)
            case Names.TOKENIZER | Names.MODEL:
                return None if self._may_load(spec, setting) else str(name)
            case Names.BENCHMARK if not BENCHMARK_NAME.fullmatch(name):
                return "a task file of lm-eval, which can run code,"
            case Names.BENCHMARK:
                return None if LM_EVAL in self.allowed else f"{LM_EVAL}, which downloads its data,"
            case Names.KILL_SWITCH:
                return None if self.may_read(name) else f"{name} (`raytrain stop` needs no file)"
            case Names.OUTPUT:
                return "a folder (`true` takes the run's own)"
        return "this key"

    def _may_load(self, spec: Spec | Evaluation | Subject, setting: Setting) -> bool:
        """Of a model or a tokenizer."""
        name = setting.value
        if name in BUILT_IN_TOKENIZERS if setting.names is Names.TOKENIZER else name.startswith("run:"):
            return True
        # A fork has the model and the tokenizer of its parent, and may have its stored teacher.
        is_fork = isinstance(spec, Spec) and spec.checkpoint.start
        if is_fork and (setting.key != TEACHER_KEY or name.startswith("stored:")):
            return True
        return self.may_read(name) if name.startswith("/") else self._may_download(name)

    def _may_download(self, name: str) -> bool:
        """A revision must be allowed as such, since anybody can open a pull request on the Hub."""
        patterns = (each.removeprefix(HUB) for each in self.allowed if each.startswith(HUB))
        is_id = (
            re.fullmatch(_HUB_ID.replace("*]", "]").replace("*-]", "-]"), name, re.ASCII) and ".." not in name
        )
        return bool(is_id) and any(
            re.fullmatch(re.escape(each).replace(r"\*", "[^@]*"), name) for each in patterns
        )
