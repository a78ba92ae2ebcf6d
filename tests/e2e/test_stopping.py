"""`stopped` always means scored, and exportable at the step shown."""

import psutil
import pytest

from tests.support.service import ENDLESS

SPARSE = (ENDLESS, "train.log_every=1000", "checkpoint.every=1M", "data.test=0.05")


def check_stopped(service, run, at_least):
    run = service.until(run, lambda r: r.state == "stopped" or r.step > at_least + 500)
    assert run.state == "stopped"
    assert run.step >= at_least
    assert run.reason == "it was asked to"
    last = service.client.metrics(run.id)[-1]
    assert (last["step"], last["val_loss"], last["test_loss"]) == (run.step, run.val_loss, run.test_loss)
    assert service.client.export(run.id, service.folder / f"model-{run.id}") == run.step
    assert service.json("doctor", run.id)["step"] == run.step
    return run


def test_a_paused_run_is_scored_at_its_checkpoint(service):
    service.reach(run := service.submit(*SPARSE), 5)
    (paused,) = service.json("pause", run)
    service.cli("stop", run)
    assert check_stopped(service, run, paused["step"]).step == paused["step"]
    assert service.json("show", run)["checkpoints"] == {"steps": [paused["step"]], "best": paused["step"]}


def test_a_retried_run_that_still_waits_gets_the_model_of_the_step_shown(service):
    service.reach(run := service.submit(*SPARSE), 5)
    shown = service.client.cancel(run).step
    service.reach(blocker := service.submit(ENDLESS, "resources.cpus=2", "priority=high"), 1)
    service.client.retry(run)
    service.until(run, lambda r: r.place)
    assert "waits for a worker" in service.cli("stop", run).stdout
    service.client.cancel(blocker)
    assert check_stopped(service, run, shown).step == shown


@pytest.mark.parametrize("mishap", ["pause", "preemption", "death"])
def test_a_stop_outlives(service, mishap):
    running = service.reach(run := service.submit(*SPARSE, "priority=low"), 5)
    (worker := psutil.Process(running.workers[0].pid)).suspend()
    if mishap == "pause":
        service.client.pause(run)
    elif mishap == "preemption":
        service.client.change_settings(min_run_seconds=0)
        service.submit("resources.cpus=2", "priority=high")
        service.until(run, lambda r: "preempted" in (r.reason or ""))
    shown = service.client.stop(run).step
    worker.kill() if mishap == "death" else worker.resume()
    check_stopped(service, run, shown)


def test_a_stop_while_the_service_is_down_is_carried_out_after_up(service):
    service.reach(run := service.submit(*SPARSE), 5)
    service.cli("down")
    try:
        (asked,) = service.json("stop", run)
    finally:
        service.up("--cpus", 2, "--gpus", 0)
    assert check_stopped(service, run, asked["step"]).step == asked["step"]
