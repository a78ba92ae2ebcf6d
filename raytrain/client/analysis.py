"""Comparisons, scaling fits, and curves for notebooks."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from raytrain.client.base import Base
from raytrain.errors import BadInput
from raytrain.metrics import in_catalogue_order
from raytrain.types.comparisons import MAX_RUNS, Comparison, Fit

if TYPE_CHECKING:
    import pyarrow


class AnalysisMethods(Base):
    def compare(self, *runs: str, metric: str | Sequence[str] | None = None) -> Comparison:
        """A sweep stands for its members. Runs that cannot be ranked get the verdict `refused`.

        With several metrics, the first ranks, and each row has all of them in `scores`.
        """
        metrics = [metric] if isinstance(metric, str) else list(metric or ())
        return self._call(Comparison, "GET", "/comparison", run=_checked(runs), metric=metrics or None)

    def fit(
        self,
        *runs: str,
        parameters: int | str | None = None,
        tokens: int | str | None = None,
        compute: float | None = None,
    ) -> Fit:
        """`parameters` and `tokens` ask for a run's loss, and `compute`, in FLOPs, for the best size.

        Where the points cannot support a fit, `law` is None and `refusal` says why.
        """
        asked: dict[str, Any] = {"parameters": parameters, "tokens": tokens, "compute": compute}
        return self._call(Fit, "GET", "/fit", run=_checked(runs), **asked)

    def curves(self, *runs: str) -> "pyarrow.Table":
        """A row for each logged step of each run: `run`, the settings that differ, the metrics, `seed`."""
        import pyarrow

        comparison = self.compare(*runs)
        steps = [
            (run_id, row, record)
            for row in comparison.rows
            for run_id in row.runs
            for record in self._call(list[dict[str, Any]], "GET", f"/runs/{run_id}/metrics")
        ]
        columns = {"run": pyarrow.array([run_id for run_id, _, _ in steps], pyarrow.string())}
        for key in comparison.keys:
            values = [row.settings[key] for _, row, _ in steps]
            try:
                columns[key] = pyarrow.array(values)
            except (pyarrow.ArrowException, OverflowError):  # a column has one type, unlike `auto` and 4
                columns[key] = pyarrow.array([None if value is None else str(value) for value in values])
        for name in in_catalogue_order({"step", "loss"}.union(*(record for _, _, record in steps))):
            kind = pyarrow.int64() if name in ("stage", "step", "tokens") else pyarrow.float64()
            columns[name] = pyarrow.array([record.get(name) for _, _, record in steps], kind)
        seeds = [row.run_seeds[row.runs.index(run_id)] for run_id, row, _ in steps]
        return pyarrow.table(columns | {"seed": pyarrow.array(seeds, pyarrow.int64())})


def _checked(runs: Sequence[str]) -> Sequence[str]:
    """Too many would not even fit into a request."""
    if not 0 < len(runs) <= MAX_RUNS:
        raise BadInput(f"give 1 to {MAX_RUNS:,} runs; these are {len(runs):,}")
    return runs
