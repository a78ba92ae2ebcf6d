"""Written answers to word problems, by `raytrain eval` and by lm-eval: the time, and whether they agree."""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.speed.service import Service
from raytrain.home import Home

PATTERN = r"(\d+)\D*$"
_NAMES = ("The miller", "A sailor", "Our teacher", "The owner of the café")
_THINGS = ("lanterns", "maps", "apples", "old clocks", "sacks of flour")
_PROBLEMS = (
    ("What is {a} plus {b}?", 1),
    ("What is {a} minus {b}? Give only the number.", -1),
    ("{name} has {a} {things} and buys {b} more. How many are there now?", 1),
    ("{name} had {a} {things} in the morning, and has sold {b} of them since. How many are left?", -1),
)


def write_task(path: Path, count: int) -> None:
    rng = random.Random(0)
    lines = []
    for _ in range(count):
        text, sign = rng.choice(_PROBLEMS)
        a = rng.randrange(20, 60)
        b = rng.randrange(2, 20)
        prompt = text.format(a=a, b=b, name=rng.choice(_NAMES), things=rng.choice(_THINGS))
        lines.append(json.dumps({"prompt": prompt, "answer": str(a + sign * b)}))
    path.write_text("\n".join(lines) + "\n")


def for_lm_eval(task: Path, max_tokens: int) -> dict[str, Any]:
    steps = [{"function": "regex", "regex_pattern": PATTERN}, {"function": "take_first"}]
    return {
        "task": task.stem,
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(task)}},
        "test_split": "test",
        "output_type": "generate_until",
        "doc_to_text": "prompt",
        "doc_to_target": "answer",
        "generation_kwargs": {"until": [], "max_gen_toks": max_tokens, "do_sample": False},
        "filter_list": [{"name": "last", "filter": steps}],
        "metric_list": [{"metric": "exact_match"}],
    }


def with_raytrain(model: str, task: Path, max_tokens: int) -> tuple[float, list[tuple[str, bool]]]:
    """The seconds that the command takes on a service that is up, and each answer with its verdict."""
    service = Service(Home(task.with_name("home")))
    keys = json.dumps({"path": str(task), "pattern": PATTERN, "max_tokens": max_tokens, "chat": True})
    with service.running():
        began = time.monotonic()
        job = json.loads(service.command("eval", model, "--on", keys, "--wait", "--json"))
        seconds = time.monotonic() - began
        return seconds, [(each.written, each.is_right) for each in service.client.answers(job["id"]).answers]


def with_lm_eval(model: str, task: Path, max_tokens: int, batch: int) -> tuple[float, list[tuple[str, bool]]]:
    config = task.with_suffix(".yaml")
    config.write_text(json.dumps(for_lm_eval(task, max_tokens)))
    output = task.with_name("output")
    command = [sys.executable, "-m", "lm_eval", "--model_args", f"pretrained={model},dtype=float32"]
    command += ["--tasks", str(config), "--apply_chat_template", "--device", "cpu"]
    command += ["--batch_size", str(batch), "--log_samples", "--output_path", str(output)]
    began = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    seconds = time.monotonic() - began
    (path,) = output.glob("**/samples_*.jsonl")
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda each: each["doc_id"])
    return seconds, [(each["resps"][0][0], bool(each["exact_match"])) for each in samples]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.written_answers", description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="with a chat template")
    parser.add_argument("--items", type=int, default=64)
    parser.add_argument("--max-tokens", type=int, default=96)
    parser.add_argument("--batch-size", type=int, default=32, help="lm-eval's")
    options = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="raytrain-benchmark-") as folder:
        task = Path(folder, "problems.jsonl")
        write_task(task, options.items)
        our_seconds, ours = with_raytrain(options.model, task, options.max_tokens)
        their_seconds, theirs = with_lm_eval(options.model, task, options.max_tokens, options.batch_size)
    same = sum(mine == other for mine, other in zip(ours, theirs, strict=True))
    right = sum(is_right for _, is_right in ours)
    ratio = their_seconds / our_seconds
    print(f"raytrain {our_seconds:.1f} s, lm-eval {their_seconds:.1f} s: {ratio:.1f} times sooner")
    print(f"{same} of {len(ours)} answers and verdicts are the same, and {right} are right")


if __name__ == "__main__":
    main()
