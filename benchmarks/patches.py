"""What a patch that changes nothing costs, beside the unpatched run, through a real service."""

import argparse
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.speed.rounds import alternate, ratios, spread
from raytrain import Client
from raytrain.home import Home
from raytrain.runtime.service import launcher

SPEC = {
    "recipe": "tuned",
    "model": {"layers": 2, "hidden": 128},
    "data": {"sources": [{"builtin": "python-stdlib"}], "validation_bytes": "20k"},
    "train": {"steps": 100, "seq_len": 128, "batch_size": 8, "sample_tokens": 0},
}


def train(client: Client, overrides: list[str]) -> tuple[float, list[float]]:
    """The best speed between two records, which a busy machine disturbs least, and the curve."""
    run = client.wait(client.submit(SPEC, overrides).id)
    records = client.metrics(run.id)
    return max(record["tokens_per_second"] for record in records[1:]), [record["loss"] for record in records]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="raytrain-benchmark-") as folder:
        code = Path(folder, "nothing.py")
        code.write_text("def patch(model):\n    return model\n")
        home = Home(Path(folder, "home"))
        try:
            client = Client(launcher.start(home, launcher.Options())[0].url, home.token)
            for compiles in ("false", "true"):
                plain = [f"train.compile={compiles}"]
                sides = {"plain": plain, "patched": [*plain, f"model.patch={code}:patch"]}
                results = alternate(
                    {name: partial(train, client, each) for name, each in sides.items()}, options.rounds
                )
                speeds = {name: [speed for speed, _ in each] for name, each in results.items()}
                curves = {tuple(curve) for each in results.values() for _, curve in each}
                print(
                    f"train.compile={compiles}: the curves are {'equal' if len(curves) == 1 else 'NOT equal'}"
                )
                for name, each in speeds.items():
                    print(f"  {name}: {spread(each, ',.0f')} tokens/s")
                print(f"  ratio: {ratios(speeds['patched'], speeds['plain'])}", flush=True)
        finally:
            launcher.stop(home)


if __name__ == "__main__":
    main()
