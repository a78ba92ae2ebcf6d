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
from typing import Any, NamedTuple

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


class Timed(NamedTuple):
    seconds: float
    answers: list[tuple[str, bool]]  # each with its verdict


def with_raytrain(service: Service, task: Path, options: argparse.Namespace, items: int) -> Timed:
    keys = json.dumps({"path": str(task), "pattern": PATTERN, "max_tokens": options.max_tokens, "chat": True})
    began = time.monotonic()
    printed = service.command("eval", options.model, "--on", keys, "--limit", str(items), "--wait", "--json")
    seconds = time.monotonic() - began
    answers = service.client.answers(json.loads(printed)["id"]).answers
    return Timed(seconds, [(each.written, each.is_right) for each in answers])


def with_lm_eval(task: Path, options: argparse.Namespace, items: int) -> Timed:
    config = task.with_suffix(".yaml")
    config.write_text(json.dumps(for_lm_eval(task, options.max_tokens)))
    output = task.with_name(f"output-{items}")
    command = [sys.executable, "-m", "lm_eval", "--model_args", f"pretrained={options.model},dtype=float32"]
    command += ["--tasks", str(config), "--apply_chat_template", "--device", "cpu", "--limit", str(items)]
    command += ["--batch_size", str(options.batch_size), "--log_samples", "--output_path", str(output)]
    began = time.monotonic()
    subprocess.run(command, check=True, capture_output=True)
    seconds = time.monotonic() - began
    (path,) = output.glob("**/samples_*.jsonl")
    samples = sorted(map(json.loads, path.read_text().splitlines()), key=lambda each: each["doc_id"])
    return Timed(seconds, [(each["resps"][0][0], bool(each["exact_match"])) for each in samples])


def report(what: str, ours: float, theirs: float) -> None:
    print(f"{what}: raytrain {ours:.1f} s, lm-eval {theirs:.1f} s, {theirs / ours:.2f} times as long")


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
        service = Service(Home(Path(folder, "home")))
        # One item shows what a command costs before it writes. The first of all also warms the worker.
        with service.running():
            with_raytrain(service, task, options, 2)
            our_one, ours = (with_raytrain(service, task, options, items) for items in (1, options.items))
        their_one, theirs = (with_lm_eval(task, options, items) for items in (1, options.items))
    report("the whole command", ours.seconds, theirs.seconds)
    report("less that for one item", ours.seconds - our_one.seconds, theirs.seconds - their_one.seconds)
    same = sum(mine == other for mine, other in zip(ours.answers, theirs.answers, strict=True))
    right = sum(is_right for _, is_right in ours.answers)
    print(f"{same} of {options.items} answers and verdicts are the same, and {right} are right")


if __name__ == "__main__":
    main()
