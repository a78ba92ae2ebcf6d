"""A task as lm-eval defines it. That makes the texts, in a process of its own, and raytrain scores them."""

import subprocess
import sys
import threading
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from raytrain.errors import DataError, RaytrainError
from raytrain.evaluation.tasks import Form, Item, LoadedTask, require_small
from raytrain.spec.sections.evaluation import Scored

MAX_SECONDS = 1800
_FORMS: dict[str, Form] = {
    "multiple_choice": "choices",
    "loglikelihood": "last_word",
    "loglikelihood_rolling": "corpus",
}
_one_at_a_time = threading.Lock()  # so that the members of a sweep ask once


def harness_task(name: str, settings: Scored) -> LoadedTask:
    """`name` may be the path of a task's YAML file, which is read anew each time."""
    if not find_spec("lm_eval"):
        raise DataError(
            f'"{name}" is taken as a task of lm-eval, which the service lacks: pip install "raytrain[eval]". '
            f"For a folder, write ./{name}"
        )
    with _one_at_a_time:
        ask = _asked.__wrapped__ if name.startswith("/") else _asked
        return ask(name, settings.limit, settings.shots, settings.seed, settings.context)


@lru_cache(8)
def _asked(name: str, *settings: int | None) -> LoadedTask:
    command, question = [sys.executable, "-P", "-m", __name__], msgspec.json.encode([name, *settings])
    try:
        done = subprocess.run(command, input=question, capture_output=True, timeout=MAX_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise DataError(f"lm-eval did not give {name} within {MAX_SECONDS // 60} minutes") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DataError(f"lm-eval cannot give {name}: {cause[:600]}")
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=LoadedTask)


def _build(name: str, limit: int | None, shots: int | None, seed: int, context: int) -> LoadedTask:
    from lm_eval.tasks import TaskManager

    manager = TaskManager(include_defaults=not name.startswith("/"))
    if not (Path(name).is_file() if name.startswith("/") else name in manager.all_tasks):
        raise DataError(f"it has no such task; `lm-eval ls tasks` lists them. For a folder, write ./{name}")
    loaded = manager.load([name])
    tasks, groups = list(loaded["tasks"].values()), list(loaded["groups"].values())
    forms = {_form_of(task) for task in tasks}
    means = {each.weight_by_size for group in groups for each in group.aggregate_metric_list or ()}
    if (
        len(forms) > 1
        or len(means) > 1
        or (len(tasks) > 1 and not means)
        or (len(groups) > 1 and False in means)
    ):
        raise DataError(
            f"its tasks have no common mean, so name each: {', '.join(list(loaded['tasks'])[:10])}"
        )
    items: list[Item] = []
    for task in tasks:
        own = _items_of(task, limit, shots, seed)
        for item in own if means == {False} else ():
            item.weight = 1 / len(own)
        items += own
        require_small(name, len(items), sum(item.chars for item in items))
    return LoadedTask(forms.pop(), items, context)


def _form_of(task: Any) -> Form:
    config = task.config
    if config.output_type not in _FORMS:
        raise DataError(f"{config.task} has the model generate text, and raytrain scores likelihoods")
    metrics = {each["metric"] for each in config.metric_list or ()}
    if config.process_results or task.multiple_target or "acc_mutual_info" in metrics:
        raise DataError(f"{config.task} has its own way to score, so run lm-eval on an export")
    return _FORMS[config.output_type]


def _items_of(task: Any, limit: int | None, shots: int | None, seed: int) -> list[Item]:
    if shots and task.config.num_fewshot == 0:
        raise DataError(f"{task.config.task} takes no shots")
    task.set_config(key="num_fewshot", value=(task.config.num_fewshot or 0) if shots is None else shots)
    task.set_fewshot_seed(seed=seed)
    task.build_all_requests(limit=limit)
    by_document: dict[int, list[Any]] = {}
    for instance in task.instances:
        by_document.setdefault(instance.doc_id, []).append(instance)
    items = []
    for number, instances in by_document.items():
        requests, record = [("".join(e.args[:-1]), str(e.args[-1])) for e in instances], instances[0].doc
        if task.config.output_type != "multiple_choice":
            items.append(Item(requests))
            continue
        choices = task.doc_to_choice(record)
        gold = task.doc_to_text(record) if task.multiple_input else task.doc_to_target(record)
        gold = choices.index(gold) if isinstance(gold, str) and gold in choices else gold
        if gold not in range(len(choices)):
            raise DataError(
                f"item {number + 1} of {task.config.task} has an answer that is none of its choices"
            )
        items.append(Item(requests, int(gold), [len(each) for each in choices]))
    return items


if __name__ == "__main__":
    try:
        built = _build(*msgspec.json.decode(sys.stdin.buffer.read()))
    except RaytrainError as error:
        sys.exit(str(error))
    except Exception as error:  # datasets and lm-eval raise any type
        sys.exit(f"{type(error).__name__}: {' '.join(str(error).split())}")
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(built))
