"""Sweeps, shared trunks, halving and forks."""

import subprocess
import sys

import pytest

from tests.support.samples import write_corpus
from tests.support.service import eventually

WSD = "schedule={kind: wsd, warmup: 10, decay_steps: 10%}"


def test_a_sweep_names_the_best_rate(service):
    ended = service.cli("sweep", service.spec, "optimizer.lr=1e-6,3e-3,30,1e30", "name=rates", "--wait")
    assert "4 runs: 80 steps" in ended.stderr
    assert "Best: optimizer.lr=0.003" in ended.stdout
    sweep = service.json("wait", "rates")
    assert sweep["best"]["overrides"] == {"optimizer.lr": 3e-3}
    assert sweep["runs"][-1]["state"] == "failed"
    assert sweep["id"] in service.cli("sweeps").stdout
    assert sweep["id"] in service.cli("status").stdout


def test_a_bad_member_queues_none_and_a_sweep_from_a_file_is_cancelled_and_removed_as_one(service, tmp_path):
    before = len(service.client.runs())
    assert "(for cpus=99)" in service.cli("sweep", service.spec, "resources.cpus=1,99", code=2).stderr
    file = tmp_path / "sweep.yaml"
    file.write_text(
        "vary:\n  optimizer.lr: log:1e-4:1e-2\n  train.steps: 10M\nbudget: 2\nseeds: 2\n",
        "utf-8-sig",
        newline="\r\n",
    )
    assert service.json("sweep", service.spec, "--file", file, "--dry-run")["cost"]["runs"] == 4
    assert len(service.client.runs()) == before
    sweep = service.json("sweep", service.spec, "--file", file)["id"]
    assert len(service.json("cancel", sweep)) == 4
    assert service.json("wait", sweep, code=1)["state"] == "cancelled"
    eventually(lambda: not any(worker.runs for worker in service.client.status().workers))
    assert len(service.json("rm", sweep, "--yes")) == 4
    assert service.client.find_sweep(sweep) is None


def test_four_budgets_share_a_trunk_and_each_equals_itself_trained_alone(service):
    common = (WSD, "model.dropout=0.1", "train.eval_every=30", "checkpoint.every=10")
    sweep = service.client.wait_for_sweep(
        service.client.sweep(service.spec, [*common, "train.steps=20,40,80,160"]).id
    )
    assert (sweep.cost.steps, sweep.cost.steps_alone) == (174, 300)  # 8.7 units of 20, not 15
    assert "saving 42% of the compute" in service.cli("show", sweep.id).stdout
    alone = {run.id: service.submit(*common, f"train.steps={run.total_steps}") for run in sweep.runs}
    for run in sorted(sweep.runs, key=lambda run: -run.total_steps):
        assert service.result(run.id) == service.result(alone[run.id])
        service.client.remove(run.id)  # the carrier goes first


def test_branches_go_on_without_a_carrier_that_is_removed_and_without_their_scheduler(service):
    sweep = service.client.sweep(service.spec, [WSD, "train.steps=10M,9M,40", "stop.steps=100000"])
    carrier, *_ = sorted(sweep.runs, key=lambda run: (run.parent is not None, -run.total_steps))
    service.client.cancel(carrier.id)
    for scheduler in service.processes("ray::Scheduler"):
        scheduler.kill()
    short = next(run.id for run in sweep.runs if run.total_steps == 40)
    inherited = service.finish(short).spec["train"]["eval_every"]
    alone = service.submit(WSD, "train.steps=40", f"train.eval_every={inherited}")
    assert service.result(short) == service.result(alone)
    assert service.client.show(short).parent not in (None, carrier.id)


def test_halving_picks_one_of_the_best_three_with_at_most_half_the_steps(service):
    grid = ["optimizer.lr=3e-4,3e-3,2e-2,3e-1", "optimizer.weight_decay=0,3", "model.init=0.02,0.3"]
    grid += ["train.steps=60", "train.log_every=20", "train.sample_tokens=0", "data.validation_bytes=4000"]
    full, halved = (
        service.client.wait_for_sweep(service.client.sweep(service.spec, grid, halving=h).id)
        for h in (False, True)
    )
    assert halved.best.overrides in [run.overrides for run in full.runs[:3]]
    assert halved.cost.steps <= full.cost.steps / 2 == 480
    assert halved.counts == {
        "stopped": 14,
        "succeeded": 2,
    }
    twin = next(run for run in full.runs if run.overrides == halved.best.overrides)
    assert service.result(halved.best.id)[1] == service.result(twin.id)[1]


def test_a_fork_takes_its_parents_curve_and_changes_the_mixture_from_there_on(service, tmp_path):
    other = write_corpus(tmp_path / "other.txt", seed=5)
    sources = f"data.sources=[{{path: {service.corpus}, weight: 3}}, {{path: {other}, weight: 1}}]"
    common = (sources, "schedule={kind: constant, warmup: 5}", "checkpoint.at=[10]", "train.eval_every=10")
    service.finish(parent := service.submit(*common))
    fork = service.json("fork", parent, "--at", 10, "data.sources.1.weight=9", "train.steps=30", "--wait")
    assert (fork["parent"], fork["parent_step"], fork["history"][0]["first_step"]) == (parent, 10, 10)
    staged = "data.stages=[{step: 10, weights: {corpus.txt: 3, other.txt: 9}}]"
    assert service.result(fork["id"]) == service.result(service.submit(*common, staged, "train.steps=30"))
    slower = service.client.fork(parent, ["optimizer.lr=1e-4", "train.steps=22"]).id
    assert [record["lr"] for record in service.result(slower)[0][-3:]] == pytest.approx([5e-3, 1e-4, 1e-4])
    for change in ("model.layers=2", "train.batch_size=8"):
        refusal = service.cli("fork", parent, change, "train.steps=30", code=2).stderr
        assert f"{change.partition('=')[0]}: the checkpoint has" in refusal


def test_optuna_can_drive_a_search(service, pytestconfig):
    command = [sys.executable, pytestconfig.rootpath / "examples/optuna_search.py", service.spec, "2"]
    assert (
        "'optimizer.lr':" in subprocess.run(command, env=service.env, capture_output=True, text=True).stdout
    )
