"""A distilled student against a plain one: at equal tokens, and at equal time."""

import argparse
from pathlib import Path
from statistics import fmean

from benchmarks.temporary_service import temporary_service

SEEDS = (0, 1, 2)
TRAIN = {"seq_len": 128, "compile": False, "eval_every": 10**9, "sample_tokens": 0}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("corpus", type=Path)
    parser.add_argument(
        "--teacher", type=Path, help="the export of an earlier teacher, in place of a new one"
    )
    parser.add_argument("--teacher-tokens", type=int, default=2_000_000)
    parser.add_argument("--student-tokens", type=int, default=400_000)
    options = parser.parse_args()
    data = {"sources": [str(options.corpus.resolve())], "tokenizer": {"train": 2048}, "validation": 0.05}
    with temporary_service() as (client, _):
        teacher = options.teacher and str(options.teacher.resolve())
        if not teacher:
            teaching = {"recipe": "tuned", "data": data, "train": TRAIN | {"tokens": options.teacher_tokens}}
            run = client.wait(client.submit(teaching | {"resources": {"cpus": 1}}).id)
            print(f"the teacher, of {run.parameters:,} parameters: {run.val_loss:.4f}", flush=True)
            teacher = run.id
        data["tokenizer"] = teacher if options.teacher else data["tokenizer"]

        def student(seed: int, tokens: int, **more: object) -> str:
            spec = {
                "recipe": "tuned",
                "model": {"layers": 2, "hidden": 64},
                "data": data,
                "resources": {"cpus": 1},
            }
            return client.submit(spec | {"train": TRAIN | {"tokens": tokens, "seed": seed}} | more).id

        def report(name: str, ids: list[str]) -> float:
            """Returns their mean speed."""
            runs = [client.wait(each) for each in ids]
            losses = [run.val_loss for run in runs]
            seconds = fmean(run.time.seconds["steps"] for run in runs)
            each = ", ".join(f"{loss:.4f}" for loss in losses)
            print(
                f"{name}: {fmean(losses):.4f} ({each}), {runs[0].tokens:,} tokens in {seconds:.1f} s",
                flush=True,
            )
            return runs[0].tokens / seconds

        # The two kinds take turns, so that a machine whose speed drifts slows both.
        tokens = options.student_tokens
        pairs = [
            (student(seed, tokens), student(seed, tokens, distill={"teacher": teacher})) for seed in SEEDS
        ]
        plain_speed = report("plain", [plain for plain, _ in pairs])
        distilled_speed = report("distilled", [distilled for _, distilled in pairs])
        in_that_time = round(tokens * plain_speed / distilled_speed)
        report("plain, at equal time", [student(seed, in_that_time) for seed in SEEDS])


if __name__ == "__main__":
    main()
