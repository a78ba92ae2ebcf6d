"""A tiny home and its archive, as each release wrote them, with what that release said of them.

`python -m tests.release.stored` adds this release's. One that is there is never written again.
"""

import hashlib
import io
import json
import shutil
import tarfile
from pathlib import Path

import raytrain
from raytrain.store import Store
from raytrain.store.accounts.credentials import hashed
from tests.support.samples import questions, write_records
from tests.support.service import Service, eventually

FOLDER = Path(__file__).with_name("fixtures")
RELEASES = sorted(FOLDER.glob("*.tar.xz"))
TOKEN = "the member's token"
RECIPE = (
    *("model={layers: 1, hidden: 16, heads: 2, ffn: 16, dropout: 0.1}", "data.tokenizer={train: 270}"),
    *("train.steps=600", "train.log_every=50", "optimizer={name: muon, lr: 1e-3}", "checkpoint.keep=1"),
)
_OF_ONE_START = ("token", "ray-token", "ballast", "service.log", ".lock", "heartbeats")


def unpacked(release, folder):
    with tarfile.open(release) as packed:
        packed.extractall(folder, filter="data")
    return folder


def answers_of(get):
    """`get` gives the bytes of a route's answer."""
    paths = ["/users", "/settings", "/cache"]
    paths += [f"/sweeps/{sweep['id']}" for sweep in json.loads(get("/sweeps"))]
    runs = [f"/runs/{run['id']}" for run in json.loads(get("/runs"))]
    paths += [
        run + part
        for run in runs
        for part in ("", "/spec", "/metrics", "/logs", "/checkpoints", "/scores", "/provenance")
    ]
    answers = {path: json.loads(get(path)) for path in paths}
    for run in (run for run in runs if answers[f"{run}/checkpoints"]["steps"]):
        with tarfile.open(fileobj=io.BytesIO(get(f"{run}/model"))) as model:
            answers[f"{run}/model"] = {
                file.name: hashlib.sha256(model.extractfile(file).read()).hexdigest() for file in model
            }
    return answers


def _fill(service):
    admin = service.client
    admin.add_user("member")
    Store(service.home.store_file)._db.write("UPDATE tokens SET hash = ?", hashed(TOKEN))
    member = raytrain.Client(admin.url, TOKEN)
    admin.set_user("member", weight=2, max_queued=9)
    admin.change_settings(keep_days=7)
    quiz = write_records(service.folder / "quiz.jsonl", questions(5))
    whole = [
        *RECIPE,
        "name=whole",
        "tags=[kept]",
        "note=why",
        "logging.tensorboard=true",
        "eval={tasks: [quiz.jsonl], every: 300}",
    ]
    service.finish(member.submit(service.spec, whole).id)
    service.finish(member.evaluate("whole", quiz, limit=3).id)
    service.reach(paused := member.submit(service.spec, [*RECIPE, "name=paused"]).id, 1)
    member.pause(paused)
    service.until(paused, lambda run: run.state == "paused")
    vary = [*RECIPE[:2], "train.steps=2", "optimizer.name=adamw", "train.seed=0,1"]
    member.wait_for_sweep(member.sweep(service.spec, vary).id)
    member.cancel(member.submit(service.spec, [*RECIPE, "name=cancelled"]).id)
    eventually(lambda: not any(worker.runs for worker in admin.status().workers))


def _write(folder):
    with Service(folder) as service:
        _fill(service.up("--cpus", 1, "--gpus", 0, "--archive", folder / "archive"))
        answers = answers_of(lambda path: service.client._connection.open("GET", path).read())
    (folder / "answers.json").write_text(json.dumps(answers))

    def lasting(file):
        file.uid, file.gid, file.uname, file.gname = 0, 0, "", ""
        return None if file.name.endswith(_OF_ONE_START) else file

    with tarfile.open(FOLDER / f"{raytrain.__version__}.tar.xz", "x:xz") as packed:
        for name in ("home", "archive", "answers.json"):
            packed.add(folder / name, name, filter=lasting)


if __name__ == "__main__":
    (
        scratch := Path("/tmp/raytrain-fixture")
    ).mkdir()  # the path is stored, so it says nothing of the machine
    try:
        _write(scratch)
    finally:
        shutil.rmtree(scratch)
