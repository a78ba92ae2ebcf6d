"""The policy on real Ray, with two logical GPUs."""

import sqlite3
from contextlib import closing, suppress

import psutil
import pytest

from tests.support.service import ELASTIC, ENDLESS, LONG, NO_REAL_GPUS, Service, eventually, held


@pytest.fixture(scope="module")
def _gpu_service(tmp_path_factory):
    with Service(tmp_path_factory.mktemp("gpus"), env=NO_REAL_GPUS) as service:
        yield service.up("--cpus", 1, "--gpus", 2)


@pytest.fixture
def service(_gpu_service):
    yield _gpu_service
    _gpu_service.client.change_settings(min_run_seconds=30, devices=None, share_processes=False, proof="gpu")
    _gpu_service.clear()


def on_gpu(service, share, *changes, owner="alice"):
    return service.submit(*changes, f"resources={{gpu: {share}}}", owner=owner)


def placed(service):
    return {worker.device: set(worker.runs) for worker in service.client.status().workers if worker.runs}


def test_small_runs_pack_onto_one_gpu_and_leave_the_other_whole(service):
    small = {on_gpu(service, "auto", ENDLESS), on_gpu(service, 0.5, ENDLESS)}
    eventually(lambda: placed(service) == {"gpu:0": small})
    big = on_gpu(service, 1, ENDLESS)
    eventually(lambda: placed(service) == {"gpu:0": small, "gpu:1": {big}})
    too_wide = on_gpu(service, 0.75)
    assert service.until(too_wide, lambda run: run.place).reason == "next in line: waiting for 75% of a GPU"
    assert [service.reach(run, 1).workers[0].device for run in (*small, big)] == ["gpu:0", "gpu:0", "gpu:1"]


def test_a_short_run_backfills_while_a_gang_holds_its_reservation(service):
    long = on_gpu(service, 1, ENDLESS)
    service.reach(long, 1)
    gang = service.submit("resources={gpu: 1, workers: 2}")
    assert "2 workers at once" in service.until(gang, lambda run: run.place).reason
    service.finish(on_gpu(service, 1))
    assert service.client.show(gang).attempts == 0
    service.client.cancel(long)
    assert {worker.device for worker in service.finish(gang).workers} == {"gpu:0", "gpu:1"}


def test_a_higher_priority_preempts_and_the_victim_is_unchanged(service, undisturbed):
    service.cli("settings", "--devices", "0", "--min-run-seconds", 0)
    eventually(lambda: len(service.client.status().workers) == 2)
    with held():
        victim = on_gpu(service, 1, *LONG)
        service.reach(victim, 1)
        urgent = on_gpu(service, 1, "priority=high")
        service.finish(urgent)
    assert service.result(victim) == undisturbed
    first, second = service.client.show(victim).history
    assert first.outcome == "yielded"
    assert urgent in first.detail
    assert f"saved the checkpoint of step {second.first_step}\nqueued" in service.log(victim)


def trains_on(service, run, workers):
    def has_taken_a_step(current):
        first_step = current.history[-1].first_step if current.history else None
        return len(current.workers) == workers and first_step and current.step > first_step

    return service.until(run, has_taken_a_step)


def test_a_run_takes_an_idle_gpu_gives_it_to_a_newcomer_and_takes_it_back(service):
    service.client.change_settings(min_run_seconds=0)
    run = service.submit(*ELASTIC)
    grown = trains_on(service, run, 2)
    assert f"{run} has 2 workers, with 1 GPU borrowed: " in service.cli("status").stdout
    newcomer = on_gpu(service, 1, ENDLESS)
    shrunk = trains_on(service, run, 1)
    assert placed(service) == {"gpu:0": {run}, "gpu:1": {newcomer}}
    assert shrunk.workers[0].pid == grown.history[0].workers[0].pid
    eventually(lambda: not any(psutil.pid_exists(rank.pid) for rank in grown.workers))
    service.client.cancel(newcomer)
    trains_on(service, run, 2)
    service.client.stop(run)
    ended = service.until(run, lambda current: current.state == "stopped")

    assert [attempt.outcome for attempt in ended.history] == ["yielded"] * 3 + ["stopped"]
    assert f"run {newcomer} needs a GPU that it borrowed" in ended.history[1].detail
    sizes = service.client.provenance(run).sizes
    assert [span.workers for span in sizes] == [1, 2, 1, 2]
    assert [span.first_step for span in sizes] == [attempt.first_step + 1 for attempt in ended.history]
    curve = service.client.metrics(run)
    alone = service.result(service.submit(*ELASTIC, f"train.steps={ended.step}", "resources.workers=1"))[0]
    assert [record["step"] for record in curve] == list(range(1, ended.step + 1))
    assert [record["loss"] for record in curve] == pytest.approx([each["loss"] for each in alone], abs=1e-3)


def test_a_drained_gpu_passes_its_run_on(service):
    run = on_gpu(service, 0.25, ENDLESS)
    host = service.reach(run, 1).workers[0].host
    service.cli("drain", host, "--gpu", 0)
    eventually(lambda: placed(service) == {"gpu:1": {run}})
    assert service.json("drain", host, "--gpu", 0, "--undo")["drained"] == []


def test_a_users_limit_holds_and_usage_shows_their_share(service):
    service.cli("user", "set", "bob", "--weight", 3, "--max-gpus", 1)
    first = on_gpu(service, 1, ENDLESS, owner="bob")
    service.reach(first, 1)
    second = on_gpu(service, 1, ENDLESS, owner="bob")
    assert "limit on GPUs at once is 1" in service.until(second, lambda run: run.place).reason
    service.finish(on_gpu(service, 1))
    bob = {each["user"]: each for each in service.json("usage")}["bob"]
    assert (bob["fair_share"], bob["running"], bob["waiting"]) == (0.75, 1, 1)
    assert bob["gpu_hours"] > 0
    assert [run["priority"] for run in service.json("priority", first, second, "low")] == ["low", "low"]
    assert [run["state"] for run in service.json("pause", "--user", "bob")] == ["paused", "paused"]
    assert [run["state"] for run in service.json("cancel", "--state", "paused")] == ["cancelled", "cancelled"]


def test_more_gpus_than_the_cluster_has_are_refused(service):
    error = service.cli("submit", service.spec, "resources={gpu: 1, workers: 3}", code=2).stderr
    assert "3 GPUs at once, but the cluster can have 2" in error


def test_runs_share_a_process_through_a_pause_keep_their_numbers_and_pay_nothing_for_its_death(service):
    plain = (*LONG, "model.config.attention_dropout=0")
    service.client.change_settings(share_processes=True)
    with held():
        run = on_gpu(service, 0.25, *plain)
        neighbour = on_gpu(service, 0.25, *plain, ENDLESS)
        (pid,) = {service.reach_checkpoint(each).workers[0].pid for each in (neighbour, run)}
        service.client.pause(run)
        service.until(run, lambda current: current.state == "paused")
        service.client.resume(run)
        resumed = service.until(run, lambda current: current.attempts == 2 and current.history[1].first_step)
        assert resumed.workers[0].pid == pid
        psutil.Process(pid).kill()
    assert service.finish(run).workers[0].pid != service.reach(neighbour, 1).workers[0].pid
    outcomes = [attempt.outcome for attempt in service.client.show(run).history]
    assert outcomes == ["yielded", "interrupted", "finished"]
    service.client.cancel(neighbour)
    service.client.change_settings(share_processes=False)
    assert service.result(run) == service.result(on_gpu(service, 1, *plain))


def test_a_halving_sweep_keeps_its_process_from_rung_to_rung(service):
    service.client.change_settings(share_processes=True)
    service.client.change_settings(devices=[0])
    eventually(lambda: len(service.client.status().workers) == 2)
    grid = ("resources.gpu=0.25", "resources.cpus=0", "train.steps=80", "optimizer.lr=1e-4,1e-3,3e-3,1e-2")
    sweep = service.client.wait_for_sweep(service.client.sweep(service.spec, grid, halving=True).id)
    runs = [service.client.show(run.id) for run in sweep.runs]
    assert sorted(run.attempts for run in runs)[-2] > 1
    assert len({attempt.workers[0].pid for run in runs for attempt in run.history}) == 1


def trial_times(service):
    with closing(sqlite3.connect(service.home.store_file)) as store:
        return [row[0] for row in store.execute("SELECT at FROM trials")]


def test_a_proof_is_made_on_a_free_gpu_while_the_data_is_prepared(service):
    service.client.change_settings(proof="always")
    (cache_actor,) = service.processes("ray::CacheActor")
    cache_actor.suspend()
    try:
        run = on_gpu(service, 1)
        eventually(lambda: len(trial_times(service)) == 2)
        assert not placed(service)
    finally:
        with suppress(psutil.NoSuchProcess):  # The watchdog may have replaced it.
            cache_actor.resume()
    finished = service.finish(run)
    assert finished.attempts == 1
    assert finished.fast_paths[0].reason.startswith("proved, with gradients within")
    assert len(trial_times(service)) == 2
    assert max(trial_times(service)) < finished.started_at
    assert "(100% of GPU 0), which is free" in service.log(run)
