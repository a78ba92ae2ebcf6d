"""A run's model card."""

import html
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import quote

from raytrain.spec.yaml_text import write_yaml
from raytrain.types.provenance import Provenance
from raytrain.types.runs import RunDetail
from raytrain.types.scores import Score
from raytrain.utils import formatting as fmt

CURVE_FILE = "loss.svg"
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")


def model_card(
    run: RunDetail, step: int, scores: Sequence[Score] = (), made_by: Provenance | None = None
) -> str:
    spec = shareable(run.spec)
    model = run.spec["model"]
    base = str(model.get("from", "")).partition("@")[0]
    facts: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["raytrain"],
    }
    facts |= {"base_model": base} if _HUB_ID.fullmatch(base) else {}
    datasets = sorted({source["hub"] for source in spec["data"]["sources"] if "hub" in source})
    if datasets:
        facts["datasets"] = datasets
    sources = [source.get("hub") or source["name"] for source in spec["data"]["sources"]]
    tokens = step * spec["train"]["batch_size"] * spec["train"]["seq_len"]
    losses = {"Loss": run.loss, "Validation loss": run.val_loss, "Test loss": run.test_loss}
    rows = {
        "Architecture": f"{model['family']}, {run.parameters:,} parameters",
        "Shape": "{layers} layers of width {hidden}, {heads} heads, a vocabulary of {vocab:,}".format(
            **model
        ),
        **({"Fine-tuned from": spec["model"]["from"]} if base else {}),
        **({"Distilled from": spec["distill"]["teacher"]} if spec.get("distill") else {}),
        **({"Objective": "DPO, whose loss is not a cross-entropy"} if spec.get("dpo") else {}),
        "Data": ", ".join(sources[:20]) + (f" and {len(sources) - 20} more" if len(sources) > 20 else ""),
        "Trained on": f"{tokens:,} tokens, in {fmt.plural(step, 'step')}",
        **{name: fmt.loss(loss) for name, loss in losses.items() if loss is not None and step == run.step},
    }
    table = "".join(f"| {name} | {_as_text(value)} |\n" for name, value in rows.items())
    recipe = write_yaml(spec)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", recipe))])
    return (
        f"---\n{write_yaml(facts)}---\n\n# {_as_text(run.name)}\n\nTrained with raytrain.\n\n"
        f"| | |\n|---|---|\n{table}\n![The loss at each step]({CURVE_FILE})\n\n"
        f"{_scores(scores)}{_lineage(made_by) + _provenance(made_by) if made_by else ''}"
        "## Training it again\n\nSave this as `spec.yaml`, with any local files beside it, and run "
        f"`raytrain submit spec.yaml`.\n\n{fence}yaml\n{recipe}{fence}\n"
    )


def _scores(scores: Sequence[Score]) -> str:
    rows = [
        f"| {_as_text(score.label)} | {score.count:,} | {_as_text(name)} | {fmt.loss(value)} | "
        f"{' to '.join(map(fmt.loss, score.intervals.get(name, ())))} | {score.chance[name]:.4g} |\n"
        for score in scores
        for name, value in score.metrics.items()
    ]
    head = "## Scores\n\nBy lm-eval's rules.\n\n| task | items | metric | value | 95% interval | chance |\n"
    remarks = "".join(
        f"- {_as_text(score.label)}: {_as_text(remark)}\n" for score in scores for remark in _remarks(score)
    )
    table = f"{head}{'|---' * 6}|\n{''.join(rows)}\n" if rows else ""
    return f"{table}{remarks}\n" if remarks else table


def _remarks(score: Score) -> list[str]:
    seen = f"{score.seen_in_training or 0:,} of its {score.count:,} items occur in the training text."
    return [seen, *score.notes] if score.seen_in_training else score.notes


def _lineage(made_by: Provenance) -> str:
    lines = []
    for each in made_by.lineage:
        name = f"[{_as_text(each.name)}]({quote(each.url, safe=':/')})" if each.url else _as_text(each.name)
        lines.append(
            f"- {_as_text(each.relation if each.of else f'It {each.relation}')} {name}{each.place}.\n"
        )
    return f"## Lineage\n\n{''.join(lines)}\n" if lines else ""


def _provenance(made_by: Provenance) -> str:
    rows = "".join(f"| {_as_text(name)} | {_as_text(value)} |\n" for name, value in made_by.facts())
    return f"## Provenance\n\n| | |\n|---|---|\n{rows}\n" if rows else ""


def shareable(spec: dict[str, Any]) -> dict[str, Any]:
    """Without the service's folders, and without what changes no number."""

    def bare(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: bare(inner, name) for name, inner in value.items()}
        if isinstance(value, list):
            return [bare(inner) for inner in value]
        is_place = key in ("path", "tokenizer", "from", "teacher", "lm_eval") and str(value).startswith(
            ("/", "s3://")
        )
        return (
            "./" + re.sub(r"^[^*?]*/(?=[^/*?]+(/[^/]*[*?].*)?$)", "", value.rstrip("/"))
            if is_place
            else value
        )

    kept = {
        key: value
        for key, value in spec.items()
        if key not in ("logging", "publish", "priority", "tags", "note", "project")
    }
    shared: dict[str, Any] = bare(kept)
    shared["stop"].pop("file", None)
    shared.get("distill", {}).pop("size", None)
    return shared


def _as_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|#!~$])", r"\\\1", html.escape(" ".join(text.split()), quote=False))
