"""The recipe `tuned`, tuned and judged through a real service."""

import argparse
import tempfile
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from benchmarks.speed.rounds import ratios, spread
from raytrain import Client
from raytrain.home import Home
from raytrain.runtime.service import launcher
from raytrain.spec import load_spec
from raytrain.spec.sections.optimizer import SCALES
from raytrain.spec.values import as_count
from raytrain.types.runs import RunDetail
from raytrain.types.sweeps import Sweep

SHAPES = {"2x64": "{layers: 2, hidden: 64}", "nano": "{preset: nano}", "4x256": "{layers: 4, hidden: 256}"}
WIDTHS = (32, 64, 128, 256)
LADDER_WIDTHS = (32, 48, 64, 96)
LADDER_SHARES = (1 / 16, 1 / 8, 1 / 4, 1 / 2)
BEYOND_WIDTH = 160


class Judge:
    def __init__(self, client: Client, spec: dict[str, Any], tokens: int, seeds: int) -> None:
        self._client = client
        self._spec = spec
        self._tokens = tokens
        self._seeds = seeds

    def _train(self, *changes: str) -> RunDetail:
        run = self._client.wait(self._client.submit(self._spec, changes).id)
        assert run.val_loss, run.reason
        assert self._client.metrics(run.id)[-1]["epoch"] <= 1, "the texts are too short: they would repeat"
        return run

    def _sweep(self, vary: dict[str, Any]) -> Sweep:
        side_by_side = {"model.layers": 2, "resources.cpus": 1}
        return self._client.sweep(self._spec, side_by_side | vary, seeds=self._seeds)

    def _losses(self, *sweeps: Sweep) -> list[float]:
        """Of each sweep, the mean over its seeds."""
        return [fmean(run.val_loss for run in self._client.wait_for_sweep(each.id).runs) for each in sweeps]

    def _scaled(self, width: int, key: str, factor: float) -> Sweep:
        fixed = {"model.hidden": width, "train.tokens": self._tokens // 2}
        usual = load_spec(self._spec, [f"{name}={value}" for name, value in fixed.items()]).spec.optimizer
        return self._sweep(fixed | {f"optimizer.{key}": [factor * getattr(usual, key)]})

    def half_the_tokens(self, shape: str) -> None:
        """The time is a whole run's, with its validations and checkpoints, on a warm worker."""
        self._train("train.steps=1")
        sides: dict[str, list[RunDetail]] = {"classic": [], "tuned": []}
        for seed in range(self._seeds):
            for recipe, tokens in (("classic", self._tokens), ("tuned", self._tokens // 2)):
                changes = f"recipe={recipe}", f"train.tokens={tokens}", f"train.seed={seed}"
                sides[recipe].append(self._train(f"model={SHAPES[shape]}", *changes))
        seconds = {name: [run.finished_at - run.started_at for run in runs] for name, runs in sides.items()}
        for name, runs in sides.items():
            print(
                f"{shape}, {name}: {runs[0].parameters:,} parameters, {runs[0].tokens:,} tokens, loss "
                f"{spread([run.val_loss for run in runs], '.3f')}, {spread(seconds[name], '.1f')} s"
            )
        print(f"{shape}, time of tuned / classic: {ratios(seconds['tuned'], seconds['classic'])}")

    def rates(self) -> None:
        """The rate is halved or doubled until the best one has a worse one on each side."""
        first = {
            width: {each: self._scaled(width, "lr", each) for each in (0.5, 1, 2)} for width in WIDTHS[::-1]
        }
        for width, sweeps in first.items():
            losses = dict(zip(sweeps, self._losses(*sweeps.values()), strict=True))
            while beyond := {(best := min(losses, key=losses.get)) / 2, best * 2} - losses.keys():
                (losses[min(beyond)],) = self._losses(self._scaled(width, "lr", min(beyond)))
            listed = ", ".join(f"{factor:g} times: {loss:.3f}" for factor, loss in sorted(losses.items()))
            print(f"width {width}: {listed}; the default is {losses[1] - losses[best]:.3f} behind")

    def scales(self) -> None:
        """Each group's rate halved and doubled, alone."""
        changes = [(key, factor) for key in SCALES for factor in (0.5, 2)]
        usual, *others = self._losses(*[self._scaled(64, *change) for change in [("lr", 1), *changes]])
        listed = (
            f"{key} times {factor}: {loss - usual:+.3f}"
            for (key, factor), loss in zip(changes, others, strict=True)
        )
        print(f"2x64: {usual:.3f}", *listed, sep="\n")

    def ladder(self) -> None:
        budgets = [int(self._tokens * share) for share in LADDER_SHARES]
        ladder = self._sweep({"model.hidden": list(LADDER_WIDTHS), "train.tokens": budgets})
        self._client.wait_for_sweep(ladder.id)
        beyond = self._train("model.layers=2", f"model.hidden={BEYOND_WIDTH}", f"train.tokens={self._tokens}")
        fit = self._client.fit(ladder.id, parameters=beyond.parameters, tokens=beyond.tokens)
        assert fit.prediction, fit.refusal
        print("ladder:", [(each.parameters, each.tokens, round(each.loss, 4)) for each in fit.points])
        loss = fit.prediction.loss
        print(
            f"{beyond.parameters:,} parameters and {beyond.tokens:,} tokens: predicted {loss.value:.3f} "
            f"({loss.low:.3f} to {loss.high:.3f}), found {beyond.val_loss:.3f}, "
            f"{loss.value / beyond.val_loss - 1:+.1%}",
            *fit.notes,
            sep="\n",
        )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.recipes", description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path, help="mixed by their sizes")
    parser.add_argument(
        "--only", nargs="+", choices=[*SHAPES, "rates", "scales", "ladder"], help="Default: all"
    )
    parser.add_argument("--tokens", type=as_count, default="2M", help="classic's budget")
    parser.add_argument("--seeds", type=int, default=3)
    options = parser.parse_args()
    sources = [{"path": str(path.resolve()), "weight": path.stat().st_size} for path in options.texts]
    data = {"sources": sources, "tokenizer": {"train": 4096}}
    spec = {"recipe": "tuned", "data": data, "train": {"seq_len": 256}}
    with tempfile.TemporaryDirectory(prefix="raytrain-benchmark-") as folder:
        home = Home(Path(folder))
        try:
            client = Client(launcher.start(home, launcher.Options())[0].url, home.token)
            judge = Judge(client, spec, options.tokens, options.seeds)
            checks = {shape: partial(judge.half_the_tokens, shape) for shape in SHAPES}
            for name, check in (
                checks | {"rates": judge.rates, "scales": judge.scales, "ladder": judge.ladder}
            ).items():
                if name in (options.only or [name]):
                    check()
        finally:
            launcher.stop(home)


if __name__ == "__main__":
    main()
