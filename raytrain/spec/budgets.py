"""What a budget in epochs or time comes to, and whether `stop` cuts a schedule short."""

from collections.abc import Sequence

from raytrain.errors import SpecError
from raytrain.spec.loading import parse_spec
from raytrain.spec.overrides import with_override
from raytrain.spec.schema import MAX_TOKENS, Spec
from raytrain.utils import formatting as fmt

MAX_WARMUP_SHARE = 0.3


def with_samples(spec: Spec, samples_of_sources: Sequence[int]) -> Spec:
    """Settles `train.epochs`. As weights, the counts make the mixture end with exactly that many of each."""
    assert spec.train.epochs
    counts = [max(1, round(spec.train.epochs * samples)) for samples in samples_of_sources]
    values = spec.to_json()
    values["train"]["samples"] = sum(counts)
    if len(counts) > 1:
        for source, count in zip(values["data"]["sources"], counts, strict=True):
            source["weight"] = float(count)
    return parse_spec(values)


def without_samples(spec: Spec) -> Spec:
    """For a resolved spec that is submitted again, since its data may have changed."""
    if not spec.train.samples:
        return spec
    values = spec.to_json()
    del values["train"]["samples"]
    for source in values["data"]["sources"]:
        source.pop("weight", None)
    return parse_spec(values)


def with_expected_tokens(spec: Spec, tokens: int) -> Spec:
    """Settles `train.time`: it takes the defaults of a budget of that many tokens.

    The warm-up becomes a share, so that a slower machine cannot make it longer than the run.
    """
    values = spec.to_json()
    alike = parse_spec(with_override(values, ("train", "tokens"), min(tokens, MAX_TOKENS // 2)))
    share = min(MAX_WARMUP_SHARE, alike.schedule.warmup / (alike.train.steps or 1))
    values["train"]["batch_size"] = alike.train.batch_size
    values["optimizer"]["betas"] = list(alike.optimizer.betas)
    values["schedule"].setdefault("warmup", float(f"{share:.2g}"))
    if spec.schedule.decay_start is not None:
        values["schedule"]["decay_start"] = spec.schedule.decay_start
    return parse_spec(values)


def require_room_for_warmup(spec: Spec, steps: int, basis: str) -> None:
    """A warm-up in steps must end before a time does, which comes to about `steps`."""
    warmup = spec.schedule.warmup
    if spec.train.time and isinstance(warmup, int) and warmup >= steps:
        raise SpecError.at(
            ("train", "time"),
            f"{fmt.duration(spec.train.time)} is too short for a warm-up of {warmup:,} steps: {basis}, "
            f"it comes to {fmt.plural(steps, 'step')}. Give schedule.warmup as a share, such as 5%",
        )


def cut_before_its_decay(spec: Spec, tokens_per_second: float | None) -> str | None:
    """Says how `stop` ends the schedule early. The speed is an estimate."""
    step_seconds = spec.tokens_per_step / tokens_per_second if tokens_per_second else None
    steps = spec.planned_steps
    if spec.train.time and step_seconds and not steps:
        steps = round(spec.train.time / step_seconds)
    if spec.schedule.kind == "constant" or not steps:
        return None
    stop = spec.stop
    limits = {}
    if stop.steps:
        limits["stop.steps ends it at"] = stop.steps
    if stop.tokens:
        limits["stop.tokens ends it at"] = -(-stop.tokens // spec.tokens_per_step)
    if stop.time and step_seconds:
        limits["stop.time would end it at about"] = int(stop.time / step_seconds)
    start, length = spec.schedule.decay_window(steps)
    decay_end = min(steps, start + length)
    if not limits or min(limits.values()) >= decay_end:
        return None
    limit = min(limits, key=limits.__getitem__)
    when = "begins" if limits[limit] <= start else "is over"
    budget = "train.time" if limit.startswith("stop.time") else "train.steps"
    return (
        f"{limit} step {limits[limit]:,} of {steps:,}, before the decay of its learning rate {when}, so its "
        f"loss is higher than it need be. With {budget} instead, the schedule ends with the run"
    )
