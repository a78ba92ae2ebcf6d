"""Which rate teaches a small pretrained model to chat, by its size."""

import argparse
import json
import random
import re
from pathlib import Path

from benchmarks.temporary_service import temporary_service

QUIET = {"compile": False, "eval_every": 10**9, "sample_tokens": 0, "seq_len": 128}
ONE_CORE = {"cpus": 1}
CHATS = 2000


def write_chats(corpus: Path, path: Path) -> None:
    """Each asks for a sentence's first word, for its last, or for the sentence after it."""
    sentences = re.findall(r"[A-Z][a-z ,]{20,70}\.", corpus.read_text())
    rng = random.Random(0)
    with path.open("w") as file:
        for index in rng.sample(range(len(sentences) - 1), CHATS):
            words = sentences[index].strip(".").split()
            tasks = {"First word": words[0], "Last word": words[-1], "Go on": sentences[index + 1]}
            task, answer = rng.choice(list(tasks.items()))
            turns = [("user", f"{task}: {sentences[index]}"), ("assistant", answer)]
            messages = [{"role": role, "content": content} for role, content in turns]
            print(json.dumps({"messages": messages}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path, help="English text, to pretrain on and to make the chats of")
    parser.add_argument("--shapes", default="2x64,4x128,4x256", help="layers by width")
    parser.add_argument("--factors", default="0.33,1,3", help="of the default rate")
    parser.add_argument("--recipe", default="classic")
    parser.add_argument("--lora", action="store_true")
    options = parser.parse_args()
    with temporary_service() as (client, folder):
        write_chats(options.corpus, folder / "chats.jsonl")
        for shape in options.shapes.split(","):
            layers, hidden = map(int, shape.split("x"))
            pretraining = {
                "recipe": options.recipe,
                "model": {"layers": layers, "hidden": hidden, "vocab": 2048},
                "data": {"sources": [str(options.corpus.resolve())]},
                "train": QUIET | {"tokens": "0.4M", "batch_size": 8},
                "resources": ONE_CORE,
            }
            base = client.wait(client.submit(pretraining).id)
            spec = {
                "model": {"from": base.id} | ({"lora": {}} if options.lora else {}),
                "data": {"sources": [str(folder / "chats.jsonl")], "validation": 0.1},
                "train": QUIET | {"steps": 100, "batch_size": 4},
                "resources": ONE_CORE,
            }
            default = client.submit(spec).spec["optimizer"]["lr"]
            usual = 3e-4 if options.lora else 5e-5  # The defaults of large models.
            factors = [float(factor) for factor in options.factors.split(",") if factor != "1"]
            rates = [usual, *(factor * default for factor in factors)]
            runs = client.runs(limit=1) + [
                client.submit(spec | {"optimizer": {"lr": rate}}) for rate in rates
            ]
            for run in sorted(
                (client.wait(each.id) for each in runs), key=lambda each: each.spec["optimizer"]["lr"]
            ):
                rate = run.spec["optimizer"]["lr"]
                last = client.metrics(run.id)[-1]
                result = f"loss {last['val_loss']:.3f}, accuracy {last['val_accuracy']:.3f}"
                print(f"{shape}, {rate:.2g}{' (the default)' * (rate == default)}: {result}", flush=True)


if __name__ == "__main__":
    main()
