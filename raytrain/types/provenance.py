"""What made a run, and what has changed since."""

import shlex
from dataclasses import dataclass, field
from typing import Any, Literal

from raytrain.types.counts import described
from raytrain.utils.formatting import plural, size

MAX_LISTED_FILES = 100
PROVENANCE_FILE = "provenance.json"  # in an export


@dataclass(frozen=True)
class Origin:
    """What its submitter's client said, and what the service adds."""

    command: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    commit: str | None = None  # of the git repository that held its spec
    is_dirty: bool | None = None  # a tracked file differed from that commit
    rerun_of: str | None = None
    # What a fork's parent was validated and tested on.
    parent_scoring: list[str] = field(default_factory=list)
    stage_key: str | None = None  # A later submit of its pipeline finds it by this.


@dataclass(frozen=True)
class SourceFile:
    path: str
    bytes: int
    hash: str  # SHA-256, or S3's ETag


@dataclass(frozen=True, kw_only=True)
class Content:
    name: str
    use: Literal["training", "validation", "test"]
    location: str
    hash: str  # of its one file, of its files' hashes, or the commit on the Hub
    file_count: int
    bytes: int | None  # unknown on the Hub
    files: list[SourceFile]  # the first
    cleaning: dict[str, Any] = field(default_factory=dict)  # the source's keys for it
    counts: dict[str, int] = field(default_factory=dict)  # of the documents that were read, by their fate
    is_counted_whole: bool = False

    def __str__(self) -> str:
        amount = (
            "at the commit"
            if self.bytes is None
            else f"{plural(self.file_count, 'file')}, {size(self.bytes)}, hash"
        )
        text = f"{self.location}: {amount} {self.hash[:24]}"
        return f"{text}; {described(self.counts, is_whole=self.is_counted_whole)}" if self.counts else text


@dataclass(frozen=True)
class Environment:
    attempt: int
    host: str
    device: str
    versions: dict[str, str]  # with the driver's


@dataclass(frozen=True)
class SizeSpan:
    """Steps that a run took on one number of workers."""

    workers: int
    first_step: int
    last_step: int

    def __str__(self) -> str:
        return f"{self.workers} for steps {self.first_step:,} to {self.last_step:,}"


@dataclass(frozen=True)
class Reproduction:
    of: str
    is_same: bool | None  # None until both have weights of one step
    message: str


@dataclass(frozen=True, kw_only=True)
class Ancestor:
    role: Literal["weights", "fork", "teacher"]
    name: str  # of a run, a folder, or a model on the Hub
    of: str | None  # the name of the ancestor whose parent it is. None for the run's own parents
    at: str | None = None  # for a run: a step, or `end` or `best` while that is awaited
    run: str | None = None
    url: str | None = None  # where anybody can get it

    @property
    def relation(self) -> str:
        verb = {"weights": "starts from", "fork": "goes on from", "teacher": "learns from"}[self.role]
        return f"{self.of} {verb}" if self.of else verb

    @property
    def place(self) -> str:
        """It follows the name."""
        if self.at is None:
            return ""
        return {"end": ", at its end", "best": ", at its best step"}.get(
            self.at
        ) or f", at step {int(self.at):,}"

    def __str__(self) -> str:
        return f"{self.name} ({self.run}){self.place}" if self.run else self.name + self.place


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """A run of an earlier release has only its data, its tokenizer, its base model and its code."""

    command: list[str] = field(default_factory=list)
    overrides: list[str] = field(default_factory=list)
    commit: str | None = None
    is_dirty: bool | None = None
    sources: list[Content] = field(default_factory=list)
    tokenizer: str | None = None  # the hashes under which the service keeps these three
    base_model: str | None = None
    code: str | None = None
    environments: list[Environment] = field(default_factory=list)  # of each attempt's workers
    sizes: list[SizeSpan] = field(default_factory=list)  # in the order of their steps
    reproduction: Reproduction | None = None
    lineage: list[Ancestor] = field(default_factory=list)
    libraries: dict[str, str] = field(default_factory=dict)  # all that a command's Python had installed

    def facts(self) -> list[tuple[str, str]]:
        """For people. Attempts on the same machine share a line."""
        machines = {
            ", ".join(filter(None, [each.host, each.device, *map(" ".join, each.versions.items())])): None
            for each in self.environments
        }
        facts = [
            ("command", shlex.join(self.command)),
            ("overrides", shlex.join(self.overrides)),
            ("commit", self.commit and self.commit + ", with changes" * bool(self.is_dirty)),
            *((f"{each.use} data", str(each)) for each in self.sources[:20]),
            ("tokenizer", self.tokenizer),
            ("base model", self.base_model),
            ("own code", self.code),
            *(("ran on", each) for each in machines),
            (
                "workers",
                "; ".join(map(str, self.sizes)) if any(each.workers > 1 for each in self.sizes) else None,
            ),
            ("rerun", self.reproduction and self.reproduction.message),
        ]
        return [(name, value) for name, value in facts if value]


@dataclass(frozen=True)
class Change:
    kind: Literal["data", "code", "versions"]
    message: str


@dataclass(frozen=True, kw_only=True)
class Code:
    """The code that a run had."""

    files: list[str]
    commit: str | None
    diff: str  # A command's changes since that commit. A spec has none, since all of its code is kept.
    notes: list[str]  # on what was left out


@dataclass(frozen=True)
class Side:
    id: str
    name: str


@dataclass(frozen=True)
class SettingChange:
    key: str
    a: Any  # None where the run lacks it
    b: Any


@dataclass(frozen=True)
class FileChange:
    path: str
    change: Literal["added", "removed", "changed"]
    patch: str  # a unified diff


@dataclass(frozen=True, kw_only=True)
class Diff:
    """What changed from run `a` to run `b`."""

    a: Side
    b: Side
    settings: list[SettingChange]
    provenance: list[SettingChange]  # the commit, the hashes of the data, the device and the libraries
    files: list[FileChange]
    notes: list[str]  # on what could not be compared
