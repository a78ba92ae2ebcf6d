"""One epoch of DPO by raytrain, with its defaults, and by TRL: the same model, pairs and cores, in fp32."""

import argparse
import json
import random
import re
import time
from pathlib import Path

from benchmarks.temporary_service import temporary_service

PAIRS_IN_A_STEP = 8
PROMPT_WORDS, ANSWER_WORDS = 40, 80  # The lengths are log-normal around these medians.


def make_pairs(corpus: Path, count: int) -> list[dict[str, object]]:
    words = re.findall(r"\S+", corpus.read_text())
    rng = random.Random(0)

    def message(role: str, median: int) -> list[dict[str, str]]:
        length = min(3 * median, max(1, round(median * rng.lognormvariate(0, 0.6))))
        start = rng.randrange(len(words) - length)
        return [{"role": role, "content": " ".join(words[start : start + length])}]

    return [
        {
            "prompt": message("user", PROMPT_WORDS),
            "chosen": message("assistant", ANSWER_WORDS),
            "rejected": message("assistant", ANSWER_WORDS),
        }
        for _ in range(count)
    ]


def seconds_of_trl(model: Path, pairs: list[dict[str, object]], **settings: object) -> float:
    """Of its training alone, without loading and tokenizing."""
    import datasets
    import trl
    from transformers import PrinterCallback

    arguments = trl.DPOConfig(
        str(model.parent / "trl"),
        use_cpu=True,
        bf16=False,
        num_train_epochs=1,
        per_device_train_batch_size=PAIRS_IN_A_STEP,
        save_strategy="no",
        disable_tqdm=True,
        **settings,
    )
    trainer = trl.DPOTrainer(str(model), args=arguments, train_dataset=datasets.Dataset.from_list(pairs))
    trainer.remove_callback(PrinterCallback)
    began = time.perf_counter()
    trainer.train()
    return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.dpo", description=__doc__)
    parser.add_argument("corpus", type=Path, help="text, of which the pairs and the tokenizer are made")
    parser.add_argument("--pairs", type=int, default=96)
    options = parser.parse_args()
    pairs = make_pairs(options.corpus, options.pairs)
    train = {"precision": "fp32", "sample_tokens": 0}
    with temporary_service() as (client, folder):
        lines = [json.dumps(pair) + "\n" for pair in pairs]
        (folder / "pairs.jsonl").write_text("".join(lines))
        chats = [json.dumps({"messages": pair["prompt"] + pair["chosen"]}) + "\n" for pair in pairs]
        (folder / "chats.jsonl").write_text("".join(chats))
        # One step makes a model whose tokenizer has a chat template.
        sources = [str(options.corpus.resolve()), str(folder / "chats.jsonl")]
        first = {
            "model": {"layers": 4, "hidden": 256, "vocab": 8192},
            "data": {"sources": sources, "validation": 0},
            "train": train | {"steps": 1, "seq_len": 1024, "batch_size": 1},
        }
        base = client.wait(client.submit(first).id)
        client.export(base.id, folder / "base")
        tuning = {
            "model": {"from": base.id},
            "dpo": {},
            "data": {"sources": [str(folder / "pairs.jsonl")], "validation": 0},
            "train": train | {"epochs": 1, "batch_size": 3},
        }
        run = client.wait(client.submit(tuning).id)
        ours = run.time.seconds["steps"] + run.time.seconds.get("compiling", 0)
        print(f"raytrain: {ours:.1f} s, in {run.step} steps of {run.spec['train']['seq_len']} tokens by 3")
        for name, settings in (
            ("defaults", {}),
            ("no gradient checkpointing", {"gradient_checkpointing": False}),
        ):
            theirs = seconds_of_trl(folder / "base", pairs, **settings)
            print(f"TRL, {name}: {theirs:.1f} s, which is {theirs / ours:.2f} times as long", flush=True)


if __name__ == "__main__":
    main()
