"""What a member's spec may reach: their own uploads, and what the admin allows."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from raytrain.errors import BadInput, DataError, Key, Problem, SpecError, dotted
from raytrain.spec import Spec

HUB, WANDB = "hub:", "wandb"
_HUB_ID = r"[\w*][\w.*-]*(/[\w*][\w.*-]*)?(@[\w./*-]+)?"
_HINT = "Members may use their own uploads, and what `raytrain settings --allow` lists"


def checked_allowance(entry: str) -> str:
    """A folder, an s3:// prefix, `hub:` with an id or a pattern, or `wandb`."""
    if entry == WANDB or re.fullmatch(f"{HUB}{_HUB_ID}", entry, re.ASCII):
        return entry
    if re.fullmatch(r"s3://[\w.-]+(/[^*?[\0]*)?", entry):
        return entry.rstrip("/")
    if entry.startswith("/") and "\0" not in entry:
        return os.path.normpath(entry)
    raise BadInput(
        f'"{entry}" is none of: an absolute folder, s3://BUCKET/PREFIX, hub:ORG/NAME, hub:ORG/*, wandb'
    )


@dataclass(frozen=True)
class Confinement:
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

    def require_folders(self, spec: Spec) -> None:
        """Those of its tokenizer and its model, whose files lie side by side."""
        for name in (each for each in (spec.data.tokenizer, spec.model.base) if str(each).startswith("/")):
            assert isinstance(name, str)
            self.require(name, name)
            folder = Path(name).parent if Path(name).name == "tokenizer.json" else Path(name)
            for path in folder.iterdir() if folder.is_dir() else ():
                self.require(str(path), name)

    def check(self, spec: Spec) -> None:
        """By names alone, so that a refusal tells nothing of what exists. Listing checks each file."""
        problems = [
            Problem(key, f"{dotted(key)}: {name} is not allowed. {_HINT}")
            for key, name, is_allowed in self._uses(spec)
            if not is_allowed
        ]
        if problems:
            raise SpecError(problems[:20])

    def _uses(self, spec: Spec) -> Iterator[tuple[Key, str, bool]]:
        for section, sources in spec.data.sections.items():
            for index, source in enumerate(sources):
                if source.path:
                    yield ("data", section, index, "path"), source.path, self.may_read(source.path)
                elif source.hub:
                    name = source.hub + (f"@{source.revision}" if source.revision else "")
                    yield ("data", section, index, "hub"), name, self._may_download(name)
        named = {("data", "tokenizer"): spec.data.tokenizer, ("model", "from"): spec.model.base}
        for key, given in {} if spec.checkpoint.start else named.items():  # those are then the other run's
            is_own = given in ("bytes", "none") if key[0] == "data" else str(given).startswith("run:")
            if isinstance(given, str) and not is_own:
                yield key, given, self.may_read(given) if given.startswith("/") else self._may_download(given)
        if spec.stop.file:
            yield (
                ("stop", "file"),
                f"{spec.stop.file} (`raytrain stop` needs no file)",
                self.may_read(spec.stop.file),
            )
        if isinstance(spec.logging.tensorboard, str):
            yield ("logging", "tensorboard"), "a folder (`true` takes the run's own)", False
        if spec.logging.wandb:
            yield ("logging", "wandb"), "the service's W&B account", WANDB in self.allowed

    def _may_download(self, name: str) -> bool:
        """A revision must be allowed as such, since anybody can open a pull request on the Hub."""
        patterns = (each.removeprefix(HUB) for each in self.allowed if each.startswith(HUB))
        is_id = (
            re.fullmatch(_HUB_ID.replace("*]", "]").replace("*-]", "-]"), name, re.ASCII) and ".." not in name
        )
        return bool(is_id) and any(
            re.fullmatch(re.escape(each).replace(r"\*", "[^@]*"), name) for each in patterns
        )
