"""What `auto` comes to for the steps between validations. No timing counts, so a spec keeps its curve."""

from raytrain.spec.schema import Spec

OVERHEAD_STEPS = 3  # that a validation costs besides its passes: the device drains, and the best is copied
USUAL_COST = 0.03  # as a share of the steps' time
HIGHEST_COST = 0.25  # that a short run pays, to have a curve
FEW_POINTS = 8
MANY_POINTS = 50


def validation_interval(spec: Spec, tokens: int, expected_steps: int | None = None) -> int:
    """For a validation that scores so many tokens. Only a timed run needs `expected_steps`."""
    # A forward pass has a third of a step's arithmetic.
    cost_in_steps = tokens / 3 / spec.tokens_per_step + OVERHEAD_STEPS
    interval = cost_in_steps / USUAL_COST
    steps = expected_steps or (spec.last_step if spec.has_a_last_step else None)
    if steps:
        rare_enough = max(interval, steps / MANY_POINTS)
        often_enough = max(cost_in_steps / HIGHEST_COST, steps / FEW_POINTS)
        interval = min(rare_enough, often_enough)
    return int(float(f"{interval:.1g}"))  # Round numbers give similar runs the same steps.


def resolve_intervals(spec: Spec, validation_tokens: int, expected_steps: int | None = None) -> None:
    """Afterwards `checkpoint.every` is `auto` only if it goes by time."""
    if spec.train.eval_every == "auto":
        spec.train.eval_every = validation_interval(spec, validation_tokens, expected_steps)
    if spec.checkpoint.every == "auto" and not spec.checkpoint.goes_by_time:
        spec.checkpoint.every = spec.train.eval_every
