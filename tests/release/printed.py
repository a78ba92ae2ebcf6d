"""The fields that `--json` prints, of the commands that add some to the API's records or need no API."""

import json
import tempfile
from pathlib import Path

from typer.testing import CliRunner

from raytrain_cli.main import app_for
from tests.release.stored import RELEASES, unpacked
from tests.support.samples import tiny_values, write_corpus

NEOX = {"num_layers": 2, "hidden_size": 32, "num_attention_heads": 2, "seq_length": 32, "train_iters": 5}
NEOX |= {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "Adam", "params": {"lr": 0.001}}}


def printed_fields():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        env = {"RAYTRAIN_HOME": str(unpacked(RELEASES[-1], folder) / "home")}
        (spec := folder / "tiny.yaml").write_text(json.dumps(tiny_values(write_corpus(folder / "c.txt", 50))))
        (config := folder / "neox.yml").write_text(json.dumps(NEOX))
        for command, *arguments in (
            ("init", folder / "new.yaml"),
            ("plan", spec),
            ("import", config),
            ("show", "whole"),
            ("export", "whole", folder / "model"),
            ("sample", "whole", "--tokens", 1),
            ("files", "whole", folder / "files"),
            ("user add", "new"),
            ("user token", "new"),
            ("diff", "whole", "whole"),
            ("down",),
            ("logout",),
        ):
            words = [*command.split(), *map(str, arguments), "--json"]
            printed = CliRunner().invoke(app_for(words[0]), words, env=env, catch_exceptions=False).stdout
            yield from (f"command {command} prints {field}" for field in json.loads(printed))
