"""Pydantic's errors in the words of a spec's author."""

import difflib

from pydantic import ValidationError
from pydantic_core import ErrorDetails

from raytrain.errors import Key, Problem, dotted
from raytrain.spec.schema import Spec
from raytrain.spec.traits import keys_of
from raytrain.spec.values import Conflict, describe

MAX_PROBLEMS = 20
_TAGS = ("<plain>", "<nested>", "[key]")  # in an error's location, these are no keys

# What other trainers call our keys, where the spelling is too far off for difflib.
_OTHER_NAMES = {
    "learning_rate": "optimizer.lr",
    "max_steps": "train.steps",
    "num_train_epochs": "train.epochs",
    "num_epochs": "train.epochs",
    "block_size": "train.seq_len",
    "max_length": "train.seq_len",
    "context_length": "train.seq_len",
    "max_grad_norm": "optimizer.clip",
    "dtype": "train.precision",
    "dataset": "data.sources",
    "d_model": "model.hidden",
    "n_embd": "model.hidden",
    "intermediate_size": "model.ffn",
    "size": "model.preset",
    "base": "model.from",
    "pretrained": "model.from",
    "model_name_or_path": "model.from",
    "gradient_checkpointing": "train.activation_checkpointing",
    "kill_switch": "stop.file",
    "warmup_ratio": "schedule.warmup",
    "zero_stage": "optimizer.shard",
}


def problems_of(error: ValidationError) -> list[Problem]:
    problems = [_problem(details) for details in error.errors(include_url=False)[:MAX_PROBLEMS]]
    # A misspelt key is usually why a required one is missing, so it comes first.
    return sorted(problems, key=lambda problem: not problem.message.startswith("unknown key"))


def _problem(details: ErrorDetails) -> Problem:
    key: Key = tuple(part for part in details["loc"] if part not in _TAGS)
    context = details.get("ctx", {})
    given = details["input"]
    match details["type"]:
        case "extra_forbidden" | "invalid_key":
            key += details["loc"][-1:] if details["loc"][-1] in _TAGS else ()  # the author wrote that
            nearest = _nearest_key(key)
            hint = f' Did you mean "{nearest}"?' if nearest else ""
            return Problem(key, f'unknown key "{dotted(key)}".{hint}')
        case "missing":
            needed: dict[Key, str] = {("data",): "data.sources", ("train",): "a budget, such as train.steps,"}
            return Problem(key, f"{needed.get(key, dotted(key))} is required")
        case "value_error":
            message = str(context["error"])
            if isinstance(context["error"], Conflict):
                key += context["error"].key
        case "literal_error":
            message = f"expected {context['expected']}, not {describe(given)}".replace("'", "")
        case "model_type" | "dict_type":
            message = f"expected keys and values, not {describe(given)}"
        case "list_type":
            message = f"expected a list, not {describe(given)}"
        case "bool_type" | "bool_parsing":
            message = f"expected true or false, not {describe(given)}"
        case "too_short":
            message = "the list is empty"
        case "too_long":
            message = f"the list holds {context['max_length']:,} items at most"
        case _:
            message = details["msg"]
    return Problem(key, f"{dotted(key) or 'spec'}: {message}")


def _nearest_key(key: Key) -> str | None:
    name = str(key[-1]).lower().replace("-", "_")
    section = tuple(part for part in key[:-1] if isinstance(part, str))
    known = list(keys_of(Spec))
    siblings = [path[-1] for path in known if path[:-1] == section]
    if name in _OTHER_NAMES:
        return _OTHER_NAMES[name]
    if name not in siblings:
        for path in known:
            if name == dotted(path) or (name == path[-1] and len(path) <= 2):
                return dotted(path) if "." not in name else ": {".join(path) + ": ..." + "}" * (len(path) - 1)
    near = difflib.get_close_matches(name, siblings, n=1, cutoff=0.5)
    return dotted((*key[:-1], near[0])) if near else None
