"""Several workers on one run."""

import psutil
import pytest

from tests.support.service import LONG, eventually

PLAIN = ("train.steps=400", "train.batch_size=5", "optimizer.lr=1e-3")  # 5 sequences do not divide evenly


def test_two_workers_follow_the_one_worker_curve_also_after_a_change_in_the_middle(service):
    alone = service.result(service.submit(*PLAIN))[0]
    run = service.submit(*PLAIN)
    service.reach(run, 1)
    service.client.pause(run)
    assert 0 < service.until(run, lambda r: r.state == "paused").step < 380
    service.cli("resume", run, "--workers", 2)
    changed = service.result(run)[0]
    assert len({worker.pid for worker in service.client.show(run).workers}) == 2
    together = service.result(service.submit(*PLAIN, "resources.workers=2"))[0]
    for curve in (changed, together):
        assert [record["loss"] for record in curve] == pytest.approx(
            [record["loss"] for record in alone], abs=1e-3
        )
        assert curve[-1]["val_loss"] == pytest.approx(alone[-1]["val_loss"], abs=1e-3)


def test_a_killed_rank_or_leader_changes_no_bit_and_leaks_nothing(service):
    changes = (*LONG, "train.steps=220", "resources.workers=2")
    expected = service.result(service.submit(*changes))
    run = service.submit(*changes)
    psutil.Process(service.reach(run, 60).workers[1].pid).kill()
    service.until(run, lambda r: r.attempts == 2 and r.step > (r.history[1].first_step or 220))
    for leader in service.processes("ray::Trainer"):
        leader.kill()
    assert service.result(run) == expected
    assert [attempt.outcome for attempt in service.client.show(run).history] == ["lost", "lost", "finished"]
    eventually(
        lambda: not any(map(service.processes, ("RayTrainWorker", "TrainController", "Coordinator"))), 30
    )
    assert (
        service.in_ray("print({group['state'] for group in ray.util.placement_group_table().values()})")
        == "{'REMOVED'}"
    )
