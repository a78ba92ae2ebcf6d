"""Several workers on one run."""

import pytest

from tests.support.service import held

PLAIN = ("train.steps=80", "train.batch_size=5", "optimizer.lr=1e-3")  # 5 sequences do not divide evenly


def test_two_workers_take_over_from_one_and_follow_its_curve(service):
    alone = service.result(service.submit(*PLAIN))[0]
    with held():
        run = service.submit(*PLAIN)
        service.reach(run, 1)
        service.client.pause(run)
        assert 0 < service.until(run, lambda r: r.state == "paused").step < 70
    service.cli("resume", run, "--workers", 2)
    changed = service.result(run)[0]
    assert len({worker.pid for worker in service.client.show(run).workers}) == 2
    assert [record["loss"] for record in changed] == pytest.approx([each["loss"] for each in alone], abs=1e-3)
    assert changed[-1]["val_loss"] == pytest.approx(alone[-1]["val_loss"], abs=1e-3)
