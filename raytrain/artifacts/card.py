"""A run's model card, with its curve as a picture."""

import html
import re
from collections.abc import Sequence
from typing import Any

from raytrain import words
from raytrain.metrics import Record
from raytrain.runs import RunDetail
from raytrain.spec.yaml_text import write_yaml

CURVE_FILE = "loss.svg"
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")
_WIDTH, _HEIGHT, _MARGIN = 640, 320, 48


def model_card(run: RunDetail, step: int) -> str:
    spec, model = shareable(run.spec), run.spec["model"]
    base = str(model.get("from", "")).partition("@")[0]
    facts: dict[str, Any] = {
        "library_name": "transformers",
        "pipeline_tag": "text-generation",
        "tags": ["raytrain"],
    }
    facts |= {"base_model": base} if _HUB_ID.fullmatch(base) else {}
    if datasets := sorted({source["hub"] for source in spec["data"]["sources"] if "hub" in source}):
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
        "Data": ", ".join(sources[:20]) + (f" and {len(sources) - 20} more" if len(sources) > 20 else ""),
        "Trained on": f"{tokens:,} tokens, in {words.plural(step, 'step')}",
        **{name: words.loss(loss) for name, loss in losses.items() if loss is not None and step == run.step},
    }
    table = "".join(f"| {name} | {_as_text(value)} |\n" for name, value in rows.items())
    recipe = write_yaml(spec)
    fence = "`" * max([3, *(len(ticks) + 1 for ticks in re.findall("`+", recipe))])
    return (
        f"---\n{write_yaml(facts)}---\n\n# {_as_text(run.name)}\n\nTrained with raytrain.\n\n"
        f"| | |\n|---|---|\n{table}\n![The loss at each step]({CURVE_FILE})\n\n"
        "## Training it again\n\nSave this as `spec.yaml`, with any local files beside it, and run "
        f"`raytrain submit spec.yaml`.\n\n{fence}yaml\n{recipe}{fence}\n"
    )


def shareable(spec: dict[str, Any]) -> dict[str, Any]:
    """Without the service's folders, and without what changes no number."""

    def bare(value: Any, key: str = "") -> Any:
        if isinstance(value, dict):
            return {name: bare(inner, name) for name, inner in value.items()}
        if isinstance(value, list):
            return [bare(inner) for inner in value]
        is_place = key in ("path", "tokenizer", "from") and str(value).startswith(("/", "s3://"))
        return (
            "./" + re.sub(r"^[^*?]*/(?=[^/*?]+(/[^/]*[*?].*)?$)", "", value.rstrip("/"))
            if is_place
            else value
        )

    kept = {key: value for key, value in spec.items() if key not in ("logging", "publish", "priority")}
    shared: dict[str, Any] = bare(kept)
    shared["stop"].pop("file", None)
    return shared


def _as_text(text: str) -> str:
    return re.sub(r"([\\`*_\[\]|#!~$])", r"\\\1", html.escape(" ".join(text.split()), quote=False))


def curve_picture(records: Sequence[Record]) -> str:
    lines = {
        (label, colour): [
            (record["step"] or 0, loss) for record in records if (loss := record.get(name)) is not None
        ]
        for name, label, colour in (("loss", "training", "#2563eb"), ("val_loss", "validation", "#d97706"))
    }
    steps, losses = (
        zip(*(point for line in lines.values() for point in line), strict=True)
        if any(lines.values())
        else ((0,), (0,))
    )
    last, low, span = max(steps) or 1, min(losses), max(losses) - min(losses) or 1

    def place(step: float, loss: float) -> tuple[float, float]:
        x, y = step / last, 1 - (loss - low) / span
        return round(_MARGIN + x * (_WIDTH - 2 * _MARGIN), 1), round(
            _MARGIN / 2 + y * (_HEIGHT - 1.5 * _MARGIN), 1
        )

    parts = ['<rect width="100%" height="100%" fill="#fff"/>']
    for share in (0, 0.25, 0.5, 0.75, 1):
        x, y = place(share * last, low + share * span)
        parts.append(f'<path d="M{_MARGIN} {y}H{_WIDTH - _MARGIN}" stroke="#ddd"/>')
        parts.append(f'<text x="{_MARGIN - 6}" y="{y + 4}" text-anchor="end">{low + share * span:.2f}</text>')
        parts.append(f'<text x="{x}" y="{_HEIGHT - 26}" text-anchor="middle">{share * last:,.0f}</text>')
    parts.append(f'<text x="{_WIDTH / 2}" y="{_HEIGHT - 8}" text-anchor="middle">step</text>')
    for row, ((label, colour), line) in enumerate(item for item in lines.items() if item[1]):
        points = [place(*point) for point in line]
        path = " ".join(f"{x},{y}" for x, y in points)
        parts.append(f'<polyline points="{path}" fill="none" stroke="{colour}" stroke-width="1.6"/>')
        parts.append('<circle cx="{}" cy="{}" r="3" fill="{}"/>'.format(*points[-1], colour))
        legend = f'x="{_WIDTH - _MARGIN}" y="{42 + 16 * row}" text-anchor="end" fill="{colour}"'
        parts.append(f"<text {legend}>{label}</text>")
    size = f'width="{_WIDTH}" height="{_HEIGHT}" font-family="sans-serif" font-size="12"'
    return f'<svg xmlns="http://www.w3.org/2000/svg" {size}>\n' + "\n".join(parts) + "\n</svg>\n"
