"""From a spec's task to its items. A folder or a glob of tasks gives one for each file."""

from dataclasses import replace
from itertools import islice
from os.path import commonpath
from pathlib import PurePosixPath

from raytrain.data.selection.contamination import ItemText
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.listing import list_files
from raytrain.data.sources.readers.extents import is_one_document
from raytrain.data.sources.recipes import Corpus, PinnedFile
from raytrain.errors import DataError
from raytrain.evaluation.files import read_files, records_of
from raytrain.evaluation.forms import UnclearTask, strings_in
from raytrain.evaluation.harness import harness_task
from raytrain.evaluation.tasks import ReadTask, require_small
from raytrain.spec.sections.evaluation import Scored, Task, task_name, without_extension

MAX_FILES = 1000  # that are each scored by themselves


def read_task(task: Task, settings: Scored, access: AccessPolicy | None = None) -> dict[str, ReadTask]:
    """By their names. If there are several, the task's own name is for their mean."""
    if task.lm_eval:
        return {task.name: harness_task(task.lm_eval, settings, task.chat, task.max_tokens)}
    parts = {}
    items = 0
    chars = 0
    for name, corpus in _corpora_of(task, access).items():
        parts[name] = read_files(task, corpus, settings)
        items += len(parts[name].task.items)
        chars += sum(item.chars for item in parts[name].task.items)
        require_small(task.location, items, chars)
    if len({read.task.form == "corpus" for read in parts.values()}) > 1:
        raise UnclearTask(
            f"{task.location}: some of its files are questions and some a corpus, so they have no mean. "
            "Name them apart, or leave some out with `exclude`"
        )
    if len({read.task.form == "written" for read in parts.values()}) > 1:
        raise UnclearTask(
            f"{task.location}: only some of its files have answers to be written, so they have no mean. "
            "Name them apart, or leave some out with `exclude`"
        )
    return parts


def item_texts(task: Task, access: AccessPolicy | None) -> list[ItemText]:
    """What decontamination looks for. Records that cannot be scored still count, each as a whole."""
    settings = Scored(tasks=[task], shots=0)
    if task.lm_eval:
        return harness_task(task.lm_eval, settings).texts
    texts = []
    for corpus in _corpora_of(task, access).values():
        try:
            texts += read_files(task, corpus, settings).texts
        except UnclearTask:
            for record, _ in records_of(corpus):
                first, *others = sorted(strings_in(record), key=len, reverse=True) or [""]
                texts += [(first, ""), *((other, "") for other in others if len(other) > len(first) // 2)]
                require_small(task.location, len(texts), 0)
    return texts


def _corpora_of(task: Task, access: AccessPolicy | None) -> dict[str, Corpus]:
    listed = list_files(task, access).files
    files = [PinnedFile(file.path, file.size, file.stamp, file.format, "") for file in listed]
    whole = Corpus.of(task, tuple(files))
    if whole.tokenized:
        raise DataError(f"{whole.location} is tokenized, and a task is text: give it as a spec's data.test")
    each_alone = [replace(whole, location=file.path, files=(file,)) for file in files]
    if len(files) == 1 or all(map(_holds_one_item, each_alone)):
        return {task.name: whole}
    if len(files) > MAX_FILES:
        raise DataError(f"{whole.location}: a folder of tasks has {MAX_FILES:,} files at most")
    names = _names_of([file.path for file in files], task.name)
    return dict(zip(names, each_alone, strict=True))


def _holds_one_item(corpus: Corpus) -> bool:
    """A folder of such files is one task, as a folder of stories is one corpus."""
    (file,) = corpus.files
    if file.format == "json":
        return len(list(islice(records_of(corpus), 2))) < 2
    return is_one_document(file, corpus)


def _names_of(paths: list[str], own_name: str) -> list[str]:
    """Each file's own name, as it has when it is scored alone, unless another has that too."""
    top = commonpath(paths)
    stems = [task_name(without_extension(PurePosixPath(path).name)) for path in paths]
    names: list[str] = []
    for number, (path, stem) in enumerate(zip(paths, stems, strict=True), start=1):
        name = stem
        if stems.count(stem) > 1 or stem == own_name:
            name = task_name(str(PurePosixPath(path).relative_to(top))[-70:])
        names.append(name if name not in (*names, own_name) else f"{name}-{number}")
    return names
