"""From a ladder of runs to a scaling law, what it predicts, and whether to believe it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import correlation, fmean, geometric_mean, variance

import numpy as np

from raytrain.experiments import power_law
from raytrain.experiments.data_differences import data_notes
from raytrain.experiments.power_law import Array
from raytrain.experiments.ranking import Incomparable, by_settings, measure_of, scores_of
from raytrain.experiments.runs import ComparedRun, Measure
from raytrain.types.comparisons import CONFIDENCE, Estimate, Fit, Law, Optimum, Point, Prediction
from raytrain.utils import formatting as fmt

FLOPS_PER_PARAMETER_AND_TOKEN = 6
MIN_LEVELS = 3  # of sizes, and of budgets: two points fit any exponent
MIN_POINTS = power_law.UNKNOWNS + 2
MAX_CORRELATION = 0.95
MAX_SCATTER = 0.1
MAX_WIDTH = 0.4  # of the interval one doubling beyond the ladder, as a share of the loss
NOTABLE_MISS = 0.02
USUAL_DRIFT = 0.01  # by which real losses leave the law, for each doubling of the size or of the budget
FAR = 10  # times beyond the ladder


def fit(
    trials: Sequence[ComparedRun], target: tuple[int, int] | None = None, compute: float | None = None
) -> Fit:
    """`target` is the parameters and tokens of a run to predict, and `compute` is in FLOPs."""
    ended = [each for each in trials if each.is_complete and not each.has_diverged]
    try:
        measure = measure_of(ended)
    except Incomparable as error:
        return Fit(measure="val_loss", points=[], refusal=str(error))
    usable = [each for each in ended if each.tokens and 0 < (getattr(each, measure) or 0) < math.inf]
    points, seed_variance = _points(usable, measure)
    notes = data_notes(usable)
    unusable = len(trials) - len(usable)
    if unusable:
        notes.append(f"Left out {fmt.plural(unusable, 'run')}: unfinished, diverged or never validated.")
    if len(usable) > sum(len(point.runs) for point in points):
        notes.append("Where several settings have one size and budget, the best of them is used.")
    bare = Fit(measure=measure, points=points, notes=notes)
    refusal = _flaw_of_the_ladder(points)
    if refusal:
        return replace(bare, refusal=refusal)
    surface = _Surface.through(points, seed_variance)
    refusal = _flaw_of_the_fit(surface, points)
    if refusal:
        return replace(bare, refusal=refusal)
    law = surface.law()
    (miss, drift) = _backtest(points, seed_variance)
    surface = replace(surface, drift=math.hypot(USUAL_DRIFT, drift))
    fitted = replace(
        bare,
        points=[replace(point, fitted=law.loss(point.parameters, point.tokens)) for point in points],
        law=law,
        prediction=Prediction(*target, surface.loss(*target)) if target else None,
        optimum=surface.optimum(compute) if compute else None,
    )
    notes += _cautions(fitted, law)
    if abs(miss) >= NOTABLE_MISS:
        notes.append(
            f"Fitted without the largest size and budget, the law is {miss:+.1%} off the largest run. "
            "A prediction's interval is that much wider."
        )
    return replace(fitted, notes=notes)


def _points(trials: Sequence[ComparedRun], measure: Measure) -> tuple[list[Point], float]:
    """Also the variance of a run's log loss that taking means over seeds hides."""
    best: dict[tuple[int, int], Point] = {}
    hidden = []
    for group in by_settings(trials):
        for tokens in {each.tokens for each in group}:  # runs without an end stop where they are told
            runs = [each for each in group if each.tokens == tokens]
            scores = list(scores_of(runs, measure).values())
            place = (runs[0].parameters, tokens)
            point = Point(runs=[r.id for r in runs], parameters=place[0], tokens=tokens, loss=fmean(scores))
            best[place] = min(best.get(place, point), point, key=lambda each: each.loss)
            hidden.append(variance(map(math.log, scores)) * (1 - 1 / len(scores)) if scores[1:] else 0)
    return [best[place] for place in sorted(best)], fmean(hidden or [0])


def _levels(values: Iterable[int]) -> int:
    """Values within a tenth of each other, such as one budget in two batch sizes, are one level."""
    count = 0
    last = 0
    for value in sorted(values):
        if value > 1.1 * last:
            count = count + 1
            last = value
    return count


def _flaw_of_the_ladder(points: Sequence[Point]) -> str | None:
    sizes = [point.parameters for point in points]
    budgets = [point.tokens for point in points]
    if min(_levels(sizes), _levels(budgets)) < MIN_LEVELS or len(points) < MIN_POINTS:
        return (
            f"it takes {MIN_LEVELS} sizes, {MIN_LEVELS} token budgets and {MIN_POINTS} points; the runs that "
            f"reached their end have {_levels(sizes)}, {_levels(budgets)} and {len(points)}"
        )
    if abs(correlation(list(map(math.log, sizes)), list(map(math.log, budgets)))) > MAX_CORRELATION:
        return (
            "sizes and budgets move together, so their effects cannot be told apart; "
            "train each size on several budgets"
        )
    return None


@dataclass(frozen=True)
class _Surface:
    """A solution, with the units in which it was found."""

    solution: power_law.Solution
    size_unit: float
    token_unit: float
    loss_unit: float
    luck: Array  # for each resample, what a new run's own noise multiplies its loss by
    points: Sequence[Point]
    drift: float = 0.0  # of the log loss from the law, as a deviation for each doubling outside the points

    @classmethod
    def through(cls, points: Sequence[Point], seed_variance: float) -> "_Surface":
        columns = np.array([(each.parameters, each.tokens, each.loss) for each in points], float).T
        size, tokens, loss = map(geometric_mean, columns)
        rng = np.random.default_rng(0)
        solution = power_law.solve(columns[0] / size, columns[1] / tokens, columns[2] / loss, rng)
        noise = np.sqrt(solution.scatters**2 + seed_variance).clip(max=5)
        return cls(solution, size, tokens, loss, np.exp(noise * rng.standard_normal(len(noise))), points)

    @property
    def _laws(self) -> Array:
        return np.vstack([self.solution.law, self.solution.resampled])

    def law(self) -> Law:
        floor, a, alpha, b, beta = self._laws.T
        return Law(
            E=_estimate(floor * self.loss_unit),
            A=_estimate(a * self.loss_unit * self.size_unit**alpha),
            alpha=_estimate(alpha),
            B=_estimate(b * self.loss_unit * self.token_unit**beta),
            beta=_estimate(beta),
            scatter=self.solution.scatter,
        )

    def loss(self, parameters: float, tokens: float) -> Estimate:
        losses = power_law.losses(self._laws, parameters / self.size_unit, tokens / self.token_unit)[:, 0]
        astray = np.random.default_rng(1).normal(
            0, self.drift * self.doublings(parameters, tokens), len(self.luck)
        )
        return _estimate(losses * self.loss_unit * np.append(1, self.luck * np.exp(astray)))

    def doublings(self, parameters: float, tokens: float) -> float:
        return sum(map(math.log2, _reaches(self.points, parameters, tokens)))

    def optimum(self, compute: float) -> Optimum:
        product = compute / FLOPS_PER_PARAMETER_AND_TOKEN
        sizes = power_law.best_sizes(self._laws, product / self.size_unit / self.token_unit) * self.size_unit
        size = _estimate(sizes)
        tokens = _estimate(product / sizes)
        return Optimum(compute, size, tokens, self.loss(size.value, tokens.value))


def _reaches(points: Sequence[Point], parameters: float, tokens: float) -> list[float]:
    """How many times the size, and the budget, lie outside the ladder."""
    ladder = [point.parameters for point in points], [point.tokens for point in points]
    return [
        max(1, x / max(seen), min(seen) / x) for x, seen in zip((parameters, tokens), ladder, strict=True)
    ]


def _estimate(values: Array) -> Estimate:
    """The first is that of the fit, and the rest are those of its resamples."""
    low, high = np.quantile(values[1:], [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Estimate(float(values[0]), float(min(low, values[0])), float(max(high, values[0])))


def _flaw_of_the_fit(surface: _Surface, points: Sequence[Point]) -> str | None:
    sizes = [point.parameters for point in points]
    budgets = [point.tokens for point in points]
    scatter = surface.solution.scatter
    largest = surface.loss(max(sizes), max(budgets)).value
    for cause, corner in (("size", (min(sizes), max(budgets))), ("tokens", (max(sizes), min(budgets)))):
        if math.log(surface.loss(*corner).value / largest) < max(2.5 * scatter, 1e-3):
            return (
                f"the loss does not fall with {cause} by more than the points scatter ({scatter:.1%}); "
                "widen the ladder, train longer, or tune each size's learning rate"
            )
    beyond = surface.loss(2 * max(sizes), 2 * max(budgets))
    if scatter > MAX_SCATTER or beyond.high - beyond.low > MAX_WIDTH * beyond.value:
        return (
            f"they scatter by {scatter:.1%}, so at twice the largest size and budget the loss could be "
            f"anything from {beyond.low:.3g} to {beyond.high:.3g}; add points or seeds"
        )
    return None


def _backtest(points: Sequence[Point], seed_variance: float) -> tuple[float, float]:
    """Tries the law's form on the ladder's own top: the miss, and its part for each doubling."""
    top = max(points, key=lambda each: each.parameters * each.tokens)
    below = [each for each in points if each.parameters < top.parameters and each.tokens < top.tokens]
    if _flaw_of_the_ladder(below):
        return 0.0, 0.0
    lower = _Surface.through(below, seed_variance)
    ratio = lower.loss(top.parameters, top.tokens).value / top.loss
    return ratio - 1, abs(math.log(ratio)) / max(1, lower.doublings(top.parameters, top.tokens))


def _cautions(fitted: Fit, law: Law) -> list[str]:
    notes = [
        f"The points hardly pin down {name}: trust predictions only near them."
        for name, exponent in (("alpha", law.alpha), ("beta", law.beta))
        if exponent.high > 4 * exponent.low or exponent.high >= power_law.MAX_EXPONENT
    ]
    notes += [
        f"Run {point.runs[0]} lies {point.loss / point.fitted - 1:+.1%} off the law, so it counts less."
        for point in fitted.points
        if point.fitted and abs(math.log(point.loss / point.fitted)) > max(3 * law.scatter, 0.01)
    ]
    places: dict[str, tuple[float, float]] = {}
    if fitted.prediction:
        places["predicted run"] = fitted.prediction.parameters, fitted.prediction.tokens
    if fitted.optimum:
        places["best size for that compute"] = fitted.optimum.parameters.value, fitted.optimum.tokens.value
    for name, place in places.items():
        reach = max(_reaches(fitted.points, *place))
        if reach > FAR:
            notes.append(
                f"The {name} is {fmt.number(float(f'{reach:.2g}'))} times beyond the ladder. "
                "These runs cannot show that the law holds that far."
            )
    return notes
