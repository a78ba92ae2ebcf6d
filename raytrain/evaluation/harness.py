"""A task as lm-eval defines it. That makes the texts, in a process of its own, and raytrain scores them."""

import json
import random
import subprocess
import sys
import threading
from contextlib import suppress
from functools import lru_cache
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from raytrain.errors import DataError, RaytrainError
from raytrain.evaluation.harness_rules import answers_of, rules_of, scores_by_itself
from raytrain.evaluation.tasks import (
    MAX_NAMED_CHARS,
    Form,
    Item,
    LoadedTask,
    Prompt,
    ReadTask,
    Writing,
    loaded,
    require_small,
)
from raytrain.spec.sections.evaluation import Scored
from raytrain.utils.formatting import plural

MAX_SECONDS = 1800
LM_EVAL_SEED = 0
LM_EVAL_NUMPY_SEED = 1234
_FORMS: dict[str, Form] = {
    "multiple_choice": "choices",
    "loglikelihood": "last_word",
    "loglikelihood_rolling": "corpus",
    "generate_until": "written",
}
_one_at_a_time = threading.Lock()  # so that the members of a sweep ask once


def harness_task(
    name: str, settings: Scored, chat: bool | None = None, max_tokens: int | None = None
) -> ReadTask:
    """`name` may be the path of a task's YAML file, which is read anew each time."""
    if not find_spec("lm_eval"):
        raise DataError(
            f'"{name}" is taken as a task of lm-eval, which the service lacks: pip install "raytrain[eval]". '
            f"For a folder, write ./{name}"
        )
    with _one_at_a_time:
        ask = _asked.__wrapped__ if name.startswith("/") else _asked
        return ask(name, settings.limit, settings.shots, settings.seed, settings.context, chat, max_tokens)


@lru_cache(8)
def _asked(name: str, *settings: int | None) -> ReadTask:
    command = [sys.executable, "-P", "-m", __name__]
    question = msgspec.json.encode([name, *settings])
    try:
        done = subprocess.run(command, input=question, capture_output=True, timeout=MAX_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise DataError(f"lm-eval did not give {name} within {MAX_SECONDS // 60} minutes") from None
    if done.returncode:
        cause = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise DataError(f"lm-eval cannot give {name}: {cause[:600]}")
    return msgspec.json.decode(done.stdout.splitlines()[-1], type=ReadTask)


def _build(
    name: str,
    limit: int | None,
    shots: int | None,
    seed: int,
    context: int,
    chat: bool | None = None,
    max_tokens: int | None = None,
) -> ReadTask:
    from lm_eval.tasks import TaskManager

    # Some tasks shuffle their choices or draw their items while they load.
    random.seed(LM_EVAL_SEED)
    np.random.seed(LM_EVAL_NUMPY_SEED)
    manager = TaskManager(include_defaults=not name.startswith("/"))
    if not (Path(name).is_file() if name.startswith("/") else name in manager.all_tasks):
        raise DataError(f"it has no such task; `lm-eval ls tasks` lists them. For a folder, write ./{name}")
    found = manager.load([name])
    tasks = list(found["tasks"].values())
    groups = list(found["groups"].values())
    forms = {_form_of(task) for task in tasks}
    means = {each.weight_by_size for group in groups for each in group.aggregate_metric_list or ()}
    if (
        len(forms) > 1
        or len(means) > 1
        or (len(tasks) > 1 and not means)
        or (len(groups) > 1 and False in means)
    ):
        raise _no_common_mean(tasks)
    form = forms.pop()
    if form != "written" and (chat or max_tokens):
        raise DataError("`chat` and `max_tokens` are for written answers, and it is scored by likelihoods")
    writing = Writing([], [rules_of(task, max_tokens) for task in tasks if form == "written"], bool(chat))
    if len({tuple(rules.checks) for rules in writing.rules}) > 1:
        raise _no_common_mean(tasks)
    items: list[Item] = []
    texts: list[tuple[str, str]] = []
    spared = 0
    for number, task in enumerate(tasks):
        sampler = _SparingSampler(task)
        own = _items_of(task, limit, shots, seed)
        drawn = task.config.num_fewshot
        spared += sampler.spared
        plain = _items_of(task, limit, 0, seed) if sampler.has_drawn or task.config.description else own
        own_texts = [_own_text(item, task.config.description) for item in plain]
        texts += own_texts
        if form == "written":
            questions = [question for question, _ in own_texts]
            answers = [answers_of(task, instance.doc) for instance in task.instances]
            chats = _chats_of(task, limit, drawn, seed) if chat else [None] * len(own)
            writing.prompts += [Prompt(*each, number) for each in zip(questions, answers, chats, strict=True)]
        for item in own if means == {False} else ():
            item.weight = 1 / len(own)
        items += own
        require_small(name, len(items), sum(item.chars for item in items), MAX_NAMED_CHARS)
    if not any(item.chars for item in items):
        raise DataError("it has no text")
    departures = []
    if spared:
        departures.append(
            f"lm-eval would show {plural(spared, 'item')} their own answer as a shot. None is here."
        )
    if form == "written":
        return ReadTask(LoadedTask(form, items, context, writing=writing), texts, departures)
    return ReadTask(loaded(form, items, context), texts, departures)


def _no_common_mean(tasks: list[Any]) -> DataError:
    names = ", ".join(task.task_name for task in tasks[:10])
    return DataError(f"its tasks have no common mean, so name each: {names}")


def _chats_of(task: Any, limit: int | None, shots: int, seed: int) -> list[Any]:
    """The messages that lm-eval's `--apply_chat_template` would give a model's template."""

    def as_json(messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        if not add_generation_prompt:
            raise DataError(f"{task.config.task} begins the model's answer for it, so it takes no `chat`")
        return json.dumps(messages)

    task.set_config(key="num_fewshot", value=shots)
    task.set_fewshot_seed(seed=seed)
    task.build_all_requests(
        limit=limit, apply_chat_template=True, fewshot_as_multiturn=True, chat_template=as_json
    )
    return [json.loads(instance.args[0]) for instance in task.instances]


def _own_text(item: Item, description: str | None) -> tuple[str, str]:
    context, answer = item.requests[item.gold]
    return context.removeprefix(description or ""), answer


class _SparingSampler:
    """Keeps an item out of its own shots. lm-eval does so only where a task names one split for both."""

    def __init__(self, task: Any) -> None:
        self.spared = 0
        self.has_drawn = False
        self._task = task
        self._item: Any = None
        self._context_of = task.fewshot_context
        task.fewshot_context = self._context
        if getattr(task, "sampler", None):
            self._draw = task.sampler.sample
            task.sampler.sample = self._sample

    def _context(self, doc: Any, *arguments: Any, **options: Any) -> Any:
        self._item = doc
        return self._context_of(doc, *arguments, **options)

    def _sample(self, n: int, **options: Any) -> list[Any]:
        """The other shots stay as lm-eval draws them."""
        self.has_drawn = True
        shots = list(self._draw(n, **options))
        kept = [shot for shot in shots if not self._gives_away(shot)]
        if len(kept) == len(shots):
            return shots
        self.spared += 1
        others = (each for each in self._task.sampler.fewshot_docs() if each not in kept)
        kept += islice((each for each in others if not self._gives_away(each)), n - len(kept))
        if len(kept) < n:
            raise DataError(f"{n} shots take {n + 1} different items")
        return kept

    def _gives_away(self, shot: Any) -> bool:
        """A copy of the item may have another id."""
        task = self._task
        parts = [task.doc_to_text, task.doc_to_target]
        if task.config.doc_to_choice is not None:
            parts.append(task.doc_to_choice)
        with suppress(Exception):  # A task's shots may have other fields than its items.
            return all(part(shot) == part(self._item) for part in parts)
        return bool(shot == self._item)


def _form_of(task: Any) -> Form:
    config = task.config
    if config.output_type == "generate_until":
        return "written"
    metrics = {each["metric"] for each in config.metric_list or ()}
    has_own_scoring = config.process_results and config.output_type != "loglikelihood_rolling"
    if has_own_scoring or task.multiple_target or "acc_mutual_info" in metrics:
        raise scores_by_itself(task)
    return _FORMS[config.output_type]


def _bytes_of(task: Any, record: Any) -> int:
    """A corpus's own scoring may only count the bytes, as wikitext does before it tidies the text."""
    log_likelihood = -1.5
    match task.process_results(record, [log_likelihood]).get("bits_per_byte"):
        case (passed_on, int(size)) if passed_on == log_likelihood:
            return size
    raise scores_by_itself(task)


def _items_of(task: Any, limit: int | None, shots: int | None, seed: int) -> list[Item]:
    if shots and task.config.num_fewshot == 0:
        raise DataError(f"{task.config.task} takes no shots")
    task.set_config(key="num_fewshot", value=(task.config.num_fewshot or 0) if shots is None else shots)
    task.set_fewshot_seed(seed=seed)
    task.build_all_requests(limit=limit)
    if task.config.output_type == "generate_until":
        return [Item([(each.args[0], f" {answers_of(task, each.doc)[0]}")]) for each in task.instances]
    by_document: dict[int, list[Any]] = {}
    for instance in task.instances:
        by_document.setdefault(instance.doc_id, []).append(instance)
    items = []
    for number, instances in by_document.items():
        requests = [("".join(e.args[:-1]), str(e.args[-1])) for e in instances]
        record = instances[0].doc
        if task.config.output_type != "multiple_choice":
            items.append(
                Item(requests, lengths=[_bytes_of(task, record)] if task.config.process_results else [])
            )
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
