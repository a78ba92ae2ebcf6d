"""How long each recipe takes to a fixed validation loss, through a real service.

The rate decays over the whole run, so each budget is a run of its own. The time at the target is
interpolated between the last budget that misses it and the first that meets it.
"""

import argparse
import shlex
import tempfile
from pathlib import Path

from raytrain import Client
from raytrain.home import Home
from raytrain.runtime.service import launcher


def loss_and_seconds(client: Client, source: Path | None, overrides: list[str]) -> tuple[float, float]:
    """The seconds are those of the steps alone."""
    sources = [str(source.resolve())] if source else [{"builtin": "python-stdlib"}]
    spec = {"data": {"sources": sources}, "train": {"compile": True, "eval_every": 10**9}}
    run = client.wait(client.submit(spec, overrides).id)
    assert run.val_loss, run.reason
    records = client.metrics(run.id)
    before = [0, *(record["tokens"] for record in records)]
    parts = zip(records, before, strict=False)
    return run.val_loss, sum((each["tokens"] - start) / each["tokens_per_second"] for each, start in parts)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("recipes", nargs="*", default=[""], help="each is some KEY=VALUE overrides")
    parser.add_argument("--source", type=Path, help="Default: Python's library")
    parser.add_argument("--target", type=float, default=3.5)
    parser.add_argument("--tokens", nargs="+", default=["1M", "1.5M", "2M", "3M", "4M", "6M"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="raytrain-benchmark-") as folder:
        home = Home(Path(folder))
        try:
            client = Client(launcher.start(home, launcher.Options())[0].url, home.token)
            for recipe in options.recipes:
                missed = None
                for tokens in options.tokens:
                    overrides = [*shlex.split(recipe), f"train.tokens={tokens}"]
                    loss, seconds = loss_and_seconds(client, options.source, overrides)
                    print(f"{recipe or 'defaults'}: {tokens} tokens, {seconds:.0f} s, {loss:.3f}", flush=True)
                    if loss <= options.target and missed:
                        share = (missed[0] - options.target) / (missed[0] - loss)
                        print(f"  {options.target} takes {missed[1] * (seconds / missed[1]) ** share:.0f} s")
                    if loss <= options.target:
                        break
                    missed = loss, seconds
        finally:
            launcher.stop(home)


if __name__ == "__main__":
    main()
