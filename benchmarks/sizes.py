"""The size that `raytrain train` chooses, beside others that get the same time."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from raytrain import Client
from raytrain.home import Home
from raytrain.runtime.service import launcher


def report(client: Client, run_id: str, label: str) -> None:
    run = client.wait(run_id)
    model = run.spec["model"]
    epochs = client.metrics(run_id)[-1].get("epoch", 0)
    print(
        f"{label}: {model['layers']}x{model['hidden']}, {run.parameters:,} parameters, "
        f"{run.tokens:,} tokens, {epochs:.1f} epochs, {run.spec['train']['time']:g} s, "
        f"validation loss {run.val_loss:.3f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("texts", nargs="+", type=Path)
    parser.add_argument("--time", default="5m")
    parser.add_argument(
        "--shapes", nargs="+", default=["2x48", "2x64", "2x96", "3x128", "4x192"], metavar="LAYERSxWIDTH"
    )
    options = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="raytrain-benchmark-") as folder:
        home = Home(Path(folder, "home"))
        spec = Path(folder, "chosen.yaml")
        try:
            client = Client(launcher.start(home, launcher.Options())[0].url, home.token)
            command = ["train", *options.texts, "--time", options.time, "--spec", spec, "--json"]
            environment = os.environ | {"RAYTRAIN_HOME": str(home.root)}
            printed = subprocess.check_output(
                [sys.executable, "-m", "raytrain_cli", *command], env=environment
            )
            report(client, json.loads(printed)["id"], "chosen")
            for shape in options.shapes:
                layers, width = shape.split("x")
                overrides = [f"model.layers={layers}", f"model.hidden={width}", f"train.time={options.time}"]
                report(client, client.submit(spec, overrides).id, "by hand")
        finally:
            launcher.stop(home)


if __name__ == "__main__":
    main()
