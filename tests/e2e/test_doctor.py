"""Real runs that go wrong get the right finding."""

import csv
import io

from tests.support.samples import write_corpus


def problems(answer):
    return {(each["severity"], each["code"]) for each in answer["findings"] if each["severity"] != "info"}


def test_a_healthy_run(service):
    run = service.finish(service.submit("train.steps=200", "train.eval_every=50"))
    found = service.json("doctor", run.id, "--check")
    assert [found[name] for name in ("train_records", "eval_records")] == [200, 4]
    assert (found["train_loss"], found["eval_loss"], problems(found)) == (run.loss, run.val_loss, set())
    short, long = (service.cli("doctor", run.id, *more).stdout for more in ((), ["--all"]))
    assert short.startswith("Finished at step 200") and "optimizer_ms" in long and "optimizer_ms" not in short


def test_runs_that_diverge(service):
    wild, nan = service.submit("train.steps=60", "optimizer.lr=30"), service.submit("optimizer.lr=1e30")
    service.finish(wild)
    service.until(nan, lambda run: run.state == "failed")
    assert ("error", "loss_rising") in problems(service.json("doctor", wild))
    assert ("error", "loss_nan") in problems(service.json("doctor", nan, "--check", code=1))
    assert "The run has diverged" in service.cli("show", wild).stdout


def test_a_run_that_overfits(service):
    write_corpus(service.folder / "few.txt", count=1)
    write_corpus(service.folder / "others.txt", count=30, seed=1)
    data = ("data.sources=[few.txt]", "data.validation=[others.txt]")
    run = service.finish(service.submit(*data, "train.steps=400", "train.eval_every=40", "optimizer.lr=1e-2"))
    assert ("warning", "overfitting") in problems(service.json("show", run.id))


def test_a_name_that_starts_like_a_formula_stays_text_in_csv(service):
    service.finish(service.submit("name==1+1", owner="@all"))
    (row,) = csv.DictReader(io.StringIO(service.cli("ls", "--name", "=1+1", "--csv").stdout))
    assert (row["name"], row["owner"], row["step"]) == ("'=1+1", "'@all", "20")
