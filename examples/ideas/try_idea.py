"""Trains idea.py with three seeds, and keeps it only if it beats the last idea that was kept.

    python try_idea.py NAME [KEY=VALUE]...

It prints one line of JSON. A discarded idea.py is put back; `raytrain code NAME DIR` still fetches it.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

from raytrain import Client

HERE = Path(__file__).parent
SEEDS = 3


def judge(client, trial, kept):
    """Returns whether to keep the trial, and why."""
    for run in trial.runs:
        if run.state != "succeeded":
            return False, f"{run.state}: {run.reason}"
    if not kept:
        return True, "It is the baseline."
    comparison = client.compare(kept.sweep, trial.id)
    verdict = comparison.verdict
    if verdict.kind == "refused":  # The data has changed, which says nothing about the idea.
        sys.exit(verdict.message)
    leads = trial.runs[0].id in comparison.rows[0].runs
    return leads and verdict.kind == "better", verdict.message


def main(name, *overrides):
    client = Client()
    sweep = client.sweep(HERE / "spec.yaml", [f"name={name}", *overrides], seeds=SEEDS)
    trial = client.wait_for_sweep(sweep.id)
    newest_kept = client.search(tags=["kept"], project=trial.runs[0].project, owner=trial.owner, limit=1).runs
    kept = newest_kept[0] if newest_kept else None

    keep, why = judge(client, trial, kept)
    for run in trial.runs:
        client.label(run.id, add_tags=["kept" if keep else "discarded"])
    if kept and not keep:
        with tempfile.TemporaryDirectory() as folder:
            client.fetch_code(kept.id, folder)
            shutil.copyfile(Path(folder, "idea.py"), HERE / "idea.py")
    print(
        json.dumps({"name": name, "keep": keep, "val_loss": trial.best and trial.best.val_loss, "why": why})
    )


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
