"""How a task of lm-eval ends and judges a written answer, as data. None of its scoring code is run."""

import re
from typing import Any, Literal

from raytrain.errors import DataError
from raytrain.evaluation.prompts import DEFAULT_MAX_TOKENS
from raytrain.evaluation.tasks import Check, Filter, Rules
from raytrain.types.scores import EXACT_MATCH

_SIMPLE_FILTERS: dict[str, Literal["strip", "lower", "upper"]] = {
    "remove_whitespace": "strip",
    "lowercase": "lower",
    "uppercase": "upper",
}
_NO_FILTERS: list[dict[str, Any]] = [{"name": "none", "filter": [{"function": "take_first"}]}]
_HARMLESS_SETTINGS = {"until", "max_gen_toks", "do_sample", "temperature", "top_p", "top_k", "min_p"}


def scores_by_itself(task: Any) -> DataError:
    return DataError(f"{task.config.task} has its own way to score, so run lm-eval on an export")


def rules_of(task: Any, max_tokens: int | None) -> Rules:
    """The first of its filters gives `exact_match`, and each other one a metric under its own name."""
    from lm_eval.models.utils import normalize_gen_kwargs

    config = task.config
    if config.unsafe_code:
        raise DataError(f"{config.task} executes what the model writes, and raytrain never does")
    settings = normalize_gen_kwargs(config.generation_kwargs, DEFAULT_MAX_TOKENS)
    if settings["do_sample"] or config.repeats > 1:
        raise DataError(f"{config.task} draws its answers at random, and raytrain takes the likeliest tokens")
    unknown = sorted(settings.keys() - _HARMLESS_SETTINGS)
    if unknown:
        raise DataError(f"{config.task} generates with {unknown[0]}, so run lm-eval on an export")
    metrics = config.metric_list or [{"metric": EXACT_MATCH}]
    kinds = [(each["metric"], each.get("aggregation", "mean")) for each in metrics]
    if config.process_results or kinds != [(EXACT_MATCH, "mean")]:
        raise scores_by_itself(task)
    checks: dict[str, Check] = {}
    for pipeline in config.filter_list or _NO_FILTERS:
        name = f"{EXACT_MATCH}_{re.sub(r'[^a-z0-9]+', '_', pipeline['name'].lower())}"
        checks[name if checks else EXACT_MATCH] = _check_of(task, pipeline["filter"], metrics[0])
    stops = list(settings["until"])
    return Rules(checks, stops, stops, max_tokens or settings["max_gen_toks"])


def _check_of(task: Any, steps: list[dict[str, Any]], metric: dict[str, Any]) -> Check:
    return Check(
        [_filter_of(task, step) for step in steps if step["function"] != "take_first"],
        ignored_patterns=metric.get("regexes_to_ignore") or [],
        ignores_case=bool(metric.get("ignore_case")),
        ignores_punctuation=bool(metric.get("ignore_punctuation")),
        ignores_digits=bool(metric.get("ignore_numbers")),
    )


def _filter_of(task: Any, step: dict[str, Any]) -> Filter:
    from lm_eval.filters.extraction import RegexFilter

    if step["function"] in _SIMPLE_FILTERS:
        return Filter(_SIMPLE_FILTERS[step["function"]])
    if step["function"] != "regex":
        raise scores_by_itself(task)
    theirs = RegexFilter(**{key: value for key, value in step.items() if key != "function"})
    return Filter("regex", theirs.regex_pattern, theirs.group_select, theirs.fallback)


def answers_of(task: Any, record: Any) -> list[str]:
    target = task.doc_to_target(record)
    if task.config.doc_to_choice is not None:
        return [str(task.doc_to_choice(record)[target])]
    has_several = task.multiple_target and isinstance(target, list) and target
    return list(map(str, target)) if has_several else [str(target)]
