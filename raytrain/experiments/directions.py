"""Whether more of a metric is better, or less. Its name tells, or else the user: `max:NAME`, `min:NAME`."""

import re

from raytrain.metrics import METRICS, is_score
from raytrain.types.scores import is_higher_better

MAX = "max:"
MIN = "min:"
_HIGHER = re.compile(
    r"acc|accuracy|accuracies|f1|precision|recall|auc|auroc|bleu|sacrebleu|rouge(\d|l|lsum)?|meteor|chrf|em"
    r"|match|rewards?|iou|miou|mrr|ndcg|mcc|correlation|pearson|spearmanr?|r2|psnr|ssim|mfu|tflops"
)
_LOWER = re.compile(r"loss|perplexity|ppl|nll|bpb|bpc|error|wer|cer|mse|rmse|mae|fid|runtime|seconds|ms")
# These say how a metric was averaged or cut, as in `f1_macro` and `acc_top5`, and not what it is.
_QUALIFIER = re.compile(r"mean|avg|macro|micro|weighted|norm|score|at|top\d*|\d+")


def metric_of(measure: str) -> str:
    """The name under which it is logged."""
    return measure[len(MAX) :] if measure.startswith((MAX, MIN)) else measure


def direction_of(measure: str) -> str | None:
    """Returns MAX, MIN, or None if the name does not tell."""
    if measure.startswith((MAX, MIN)):
        return measure[: len(MAX)]
    if is_score(measure) and is_higher_better(measure.rpartition("/")[2]):
        return MAX
    if is_score(measure) and measure.endswith("/bits_per_byte"):
        return MIN
    if measure.partition("/")[0] in METRICS:  # The rest names a source, as in `val_loss/books`.
        measure = measure.partition("/")[0]
    words = [word for word in re.findall(r"[a-z0-9]+", measure.lower()) if not _QUALIFIER.fullmatch(word)]
    if not words or {"neg", "negative"} & set(words):
        return None
    if words[-2:] == ["per", "second"] or _HIGHER.fullmatch(words[-1]):
        return MAX
    return MIN if _LOWER.fullmatch(words[-1]) else None


def directed(name: str, wanted: str) -> str:
    """The metric, with the direction that `wanted` states, unless its own name says the same."""
    stated = wanted.removesuffix(metric_of(wanted))
    return name if stated == direction_of(name) else stated + name


def why_undirected(name: str) -> str:
    return f'the name "{name}" does not tell whether more is better: give {MAX}{name} or {MIN}{name}'
