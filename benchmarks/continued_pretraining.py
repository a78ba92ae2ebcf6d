"""Which rate suits a model whose pretraining goes on with another text, through a real service."""

import argparse
from pathlib import Path

from benchmarks.temporary_service import temporary_service

RATES = (5e-5, 5e-4, None, 5e-3)  # None: the default of `model.continued`
TRAIN = {"seq_len": 256, "batch_size": 16, "compile": False, "eval_every": 10**9, "sample_tokens": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("first", type=Path, help="what the model is pretrained on")
    parser.add_argument("second", type=Path, help="what it goes on with")
    options = parser.parse_args()
    first, second = (str(path.resolve()) for path in (options.first, options.second))
    with temporary_service() as (client, _):
        base = client.wait(
            client.submit({"data": {"sources": [first]}, "train": TRAIN | {"tokens": "1M"}}).id
        )
        print(f"before: {base.val_loss:.3f} on the first", flush=True)
        for rate in RATES:
            # The first text is never drawn, and only scored on the part that the base held out.
            sources = [
                {"name": "second", "path": second, "weight": 1},
                {"name": "first", "path": first, "weight": 0},
            ]
            spec = {"model": {"from": base.id, "continued": True}, "data": {"sources": sources}}
            run = client.wait(
                client.submit(spec | {"train": TRAIN | {"tokens": "0.3M"}, "optimizer": {"lr": rate}}).id
            )
            last = client.metrics(run.id)[-1]
            losses = f"{last['val_loss/second']:.3f} on the second, {last['val_loss/first']:.3f} on the first"
            print(f"{run.spec['optimizer']['lr']:g}: {losses}", flush=True)


if __name__ == "__main__":
    main()
