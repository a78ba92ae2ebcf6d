"""What made a run, and making it again."""

import hashlib
import json
import subprocess
import time
from importlib.metadata import version

from tests.support.samples import write_corpus
from tests.support.service import ENDLESS


def test_a_rerun_gives_the_same_weights_and_refuses_a_changed_byte(service, tmp_path):
    (folder := tmp_path / "study").mkdir()
    corpus, spec = write_corpus(folder / "corpus.txt", seed=11), folder / "spec.yaml"
    spec.write_text(service.spec.read_text())
    git = ["git", "-C", folder, "-c", "user.name=test", "-c", "user.email=test@localhost"]
    for command in (["init", "-q"], ["add", "spec.yaml"], ["commit", "-qm", "Add a spec"]):
        subprocess.run([*git, *command], check=True)
    apart = f"data.validation=[{service.corpus}]"
    first = service.json("submit", spec, apart, "tags=[paper]", "--wait")
    made_by, digest = first["provenance"], hashlib.sha256(corpus.read_bytes()).hexdigest()
    assert made_by["command"][:3] == ["raytrain", "submit", str(spec)] and made_by["overrides"] == [
        apart,
        "tags=[paper]",
    ]
    assert (made_by["commit"], made_by["is_dirty"]) == (
        subprocess.check_output([*git, "rev-parse", "@"], text=True).strip(),
        False,
    )
    assert (made_by["sources"][0]["hash"], made_by["sources"][0]["bytes"]) == (digest, corpus.stat().st_size)
    assert made_by["environments"][0]["versions"]["torch"] == version("torch")
    service.client.export(first["id"], tmp_path / "model")
    carried = (tmp_path / "model/provenance.json").read_text()
    assert (
        digest in carried
        and str(folder) not in carried
        and json.loads(carried)["spec"]["train"]["steps"] == 20
    )

    corpus.write_bytes(content := corpus.read_bytes())  # saved again, and the same
    again = service.json("rerun", first["id"], "--wait")
    assert again["provenance"]["reproduction"]["is_same"] and again["tags"] == ["paper"]
    assert service.result(again["id"]) == service.result(first["id"])
    longer = service.json("rerun", first["id"], "train.steps=60")
    assert longer["spec"]["schedule"]["warmup"] == 20 != first["spec"]["schedule"]["warmup"]
    service.finish(longer["id"])

    corpus.write_bytes(content[:50] + b"#" + content[51:])
    assert f"{corpus} has changed" in service.cli("rerun", first["id"], code=2).stderr
    assert f"changed data: {corpus} has changed" in service.cli("fork", first["id"], "train.steps=22").stderr
    corpus.write_bytes(content.upper())
    other = service.json("rerun", first["id"], "--allow-changed-data", "--wait")
    assert other["provenance"]["reproduction"]["message"].endswith("They differ in: data")
    compared = service.client.compare(first["id"], again["id"], other["id"])
    assert compared.keys == ["data.sources.0.content"]
    assert [row.runs for row in compared.rows] == [[first["id"], again["id"]], [other["id"]]]


def test_a_fork_onto_other_text_begins_a_validation_curve_of_its_own(service):
    parent = service.finish(service.submit("train.eval_every=10", "optimizer.lr=1e-2")).id
    (service.folder / "loud.txt").write_text(service.corpus.read_text().upper())
    same, other = (
        service.finish(service.client.fork(parent, ["train.steps=40", *more]).id).id
        for more in ([], [f"data.sources=[{service.folder / 'loud.txt'}]"])
    )
    steps = [
        [each["step"] for each in service.client.metrics(run) if "val_loss" in each] for run in (same, other)
    ]
    assert steps == [[10, 20, 30, 40], [30, 40]] and service.client.checkpoints(other).best == 40
    assert "overfitting" not in {each.code for each in service.client.diagnosis(other).findings}


def test_a_fork_cannot_hold_out_what_its_parent_was_trained_on(service):
    parent = service.finish(service.submit("train.steps=2")).id
    other = write_corpus(service.folder / "other.txt", 50, seed=5)
    swapped = service.client.fork(
        parent, ["train.steps=3", f"data.sources=[{other}]", f"data.validation=[{service.corpus}]"]
    )
    failed = service.until(swapped.id, lambda run: run.state == "failed")
    assert f"cannot be held out, since the parent run {parent} was trained on it" in failed.reason
    wider = service.finish(service.client.fork(parent, ["train.steps=3", "data.validation=0.2"]).id)
    assert [event for event in wider.events if "was trained on some of what is held out now" in event.message]


def test_a_runs_time_leaves_out_its_pause(service):
    service.reach(run := service.submit(ENDLESS), 1)
    service.client.pause(run)
    seconds = service.until(run, lambda current: current.state == "paused").seconds
    time.sleep(1)
    service.client.cancel(run)
    ended = service.client.show(run)
    assert 0 < ended.seconds == seconds < ended.finished_at - ended.started_at - 1


def test_train_needs_no_spec_and_its_timed_run_is_repeated_exactly(service, tmp_path):
    spec = tmp_path / "chosen.yaml"
    printed = service.cli(
        "train", service.corpus, "--time", "2s", "--spec", spec, "--prompt", "The", "--json"
    )
    run = service.client.show(json.loads(printed.stdout)["id"])
    assert "time: 2s" in spec.read_text()
    assert run.step == run.last_step == run.spec["train"]["pace"][-1][-1]
    assert service.client.insight(run.id).samples[-1].text.startswith("The")
    again = service.json("rerun", run.id, "--wait")
    assert service.result(again["id"]) == service.result(run.id)
