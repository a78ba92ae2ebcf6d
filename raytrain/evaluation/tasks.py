"""A task, brought to one form: texts whose likelihood is asked for, or prompts. It is kept under its hash."""

import hashlib
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import UNSET, Struct, UnsetType

from raytrain.errors import Damage, DataError, NewerFormat
from raytrain.utils.files import sync, write_atomically
from raytrain.utils.scratch import scratch_folder

TASK_VERSION = 2  # of the rules too: it is part of the hash, so a new one reuses no old score
TASK_FILE = "task.json"
MAX_CHARS = 64 * 2**20
MAX_ITEMS = 500_000
MAX_NAMED_CHARS = 4 * MAX_CHARS  # for a task of lm-eval: MMLU repeats its shots for each of four choices
Form = Literal["corpus", "choices", "pairs", "last_word", "written"]


class Item(Struct, array_like=True):
    requests: list[tuple[str, str]]  # a context, and the continuation that is scored
    gold: int = 0
    lengths: list[
        int
    ] = []  # of the choices, in characters; or of a document in bytes, if its task counts them
    weight: float = 1.0  # where a group's tasks count alike, whatever their size

    @property
    def chars(self) -> int:
        return sum(len(context) + len(continuation) for context, continuation in self.requests)


class Filter(Struct, omit_defaults=True):
    """One step from what a model wrote to what is compared."""

    kind: Literal["regex", "strip", "lower", "upper"]
    pattern: str = ""
    which: int = 0  # of its matches
    fallback: str | None = None  # for a text without one


class Check(Struct, omit_defaults=True):
    """How a written answer is held against the right ones."""

    filters: list[Filter]
    by_number: bool = False  # The last number in each is compared, by its value.
    strips_the_answer: bool = False
    ignored_patterns: list[str] = []
    ignores_case: bool = False
    ignores_punctuation: bool = False
    ignores_digits: bool = False

    @property
    def takes_the_whole_text(self) -> bool:
        return not self.by_number and all(step.kind != "regex" for step in self.filters)


class Rules(Struct):
    checks: dict[str, Check]  # by their metrics
    plain_stops: list[str]  # the texts that end an answer
    chat_stops: list[str]
    max_tokens: int | None


class Prompt(Struct, array_like=True):
    question: str  # without shots
    answers: list[str]  # Any of them is right.
    chat: list[dict[str, Any]] | None  # with shots. Its item has the same as plain text.
    rules: int = 0  # Each task of a group has its own.


class Writing(Struct):
    """What a task of written answers has beside its items."""

    prompts: list[Prompt]  # one for each item
    rules: list[Rules]
    as_chat: bool | None  # None leaves it to the model.


class LoadedTask(Struct):
    form: Form
    items: list[Item]
    context: int  # the most tokens that a model sees
    version: int = TASK_VERSION
    writing: Writing | UnsetType = UNSET  # It is left out when unset, so other tasks keep their hashes.


def writing_of(task: LoadedTask) -> Writing:
    assert isinstance(task.writing, Writing)
    return task.writing


class ReadTask(Struct, array_like=True):
    task: LoadedTask
    texts: list[tuple[str, str]]  # of each item: its own context, without shots, and its right answer
    departures: list[str]  # from lm-eval's rules, in words


def loaded(form: Form, items: list[Item], context: int) -> LoadedTask:
    """Version 2 scores a token that lies across a join. Where there can be none, stored scores still hold."""
    has_only_spaces = all(
        not before or (after.startswith(" ") and not before[-1].isspace())
        for item in items
        for before, after in item.requests
    )
    return LoadedTask(form, items, context, 1 if has_only_spaces else TASK_VERSION)


def require_small(name: str, items: int, chars: int, max_chars: int | None = None) -> None:
    max_chars = max_chars or MAX_CHARS
    if items > MAX_ITEMS or chars > max_chars:
        raise DataError(
            f"{name}: a task has {MAX_ITEMS:,} items and {max_chars // 2**20} MiB of text at most; "
            "`limit` takes its first items"
        )


def _digest_of(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:24]


def keep_task(root: Path, task: LoadedTask) -> str:
    content = msgspec.json.encode(task)
    digest = _digest_of(content)
    with scratch_folder(root) as staging:
        write_atomically(staging / TASK_FILE, content)
        try:
            staging.rename(root / digest)
        except OSError:  # It is there already, and the new copy also repairs a damaged one.
            (staging / TASK_FILE).replace(root / digest / TASK_FILE)
    sync(root)
    return digest


def load_task(folder: Path) -> LoadedTask:
    """The folder's name is the task's checksum."""
    content = (folder / TASK_FILE).read_bytes()
    if _digest_of(content) != folder.name:
        raise Damage(f"the task {folder.name} does not match its checksum")
    task = msgspec.json.decode(content, type=LoadedTask)
    if task.version > TASK_VERSION:
        raise NewerFormat(folder, task.version, TASK_VERSION)
    return task
