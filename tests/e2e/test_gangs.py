"""Several workers on one run."""

import pytest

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
