"""Ten checkpoints of a `nano` run on some tasks: `raytrain eval`, beside lm-eval once for each checkpoint."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.speed.service import Service
from raytrain.home import Home

STEPS = list(range(10, 101, 10))
_AS_LM_EVAL = {
    "query": {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"},
    "sentence_good": {
        "doc_to_text": "",
        "doc_to_choice": "{{[sentence_good, sentence_bad]}}",
        "doc_to_target": 0,
    },
}


def describe(task: Path, folder: Path) -> None:
    first = json.loads(task.read_text().partition("\n")[0])
    config = next(config for key, config in _AS_LM_EVAL.items() if key in first)
    data = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(task)}},
        "test_split": "test",
    }
    about = {"task": task.stem, "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}]}
    (folder / f"{task.stem}.yaml").write_text(json.dumps(about | data | config))


def with_lm_eval(model: Path, configs: list[Path]) -> dict[str, float]:
    command = [
        sys.executable,
        "-m",
        "lm_eval",
        "--model",
        "hf",
        "--model_args",
        f"pretrained={model},dtype=float32",
    ]
    command += ["--tasks", ",".join(map(str, configs)), "--device", "cpu", "--batch_size", "32"]
    subprocess.run([*command, "--output_path", str(model / "out")], check=True, capture_output=True)
    (path,) = model.glob("out/**/results*.json")
    return {name: each["acc,none"] for name, each in json.loads(path.read_text())["results"].items()}


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.scoring", description=__doc__)
    parser.add_argument("tasks", nargs="+", type=Path, help="JSON Lines of choices or of minimal pairs")
    tasks = [path.resolve() for path in parser.parse_args().tasks]
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with tempfile.TemporaryDirectory(prefix="raytrain-benchmark-") as name:
        folder = Path(name)
        service = Service(Home(Path(name, "home")))
        with service.running():
            spec = {"data": {"sources": [{"builtin": "python-stdlib"}]}, "train": {"steps": STEPS[-1]}}
            run = service.client.wait(service.client.submit(spec | {"checkpoint": {"at": STEPS}}).id).id
            for step in STEPS:
                service.client.export(run, folder / str(step), step=step)
            began = time.monotonic()
            options = [part for task in tasks for part in ("--on", task)]
            steps = ",".join(map(str, STEPS))
            results = json.loads(service.command("eval", run, *options, "--steps", steps, "--wait", "--json"))
            ours = time.monotonic() - began
        for task in tasks:
            describe(task, folder)
        began = time.monotonic()
        configs = list(folder.glob("*.yaml"))
        scores = {step: with_lm_eval(folder / str(step), configs) for step in STEPS}
        theirs = time.monotonic() - began
    gap = max(abs(each["metrics"]["acc"] - scores[each["step"]][each["task"]]) for each in results["results"])
    print(f"raytrain {ours:.1f} s, lm-eval {theirs:.1f} s: {theirs / ours:.1f} times sooner")
    print(f"their {len(results['results'])} accuracies differ by {gap:.4f} at most")


if __name__ == "__main__":
    main()
