"""A loop that stalls is told of and restarted, and one run's slow disk stalls none."""

import json
from urllib.request import Request, urlopen

import pytest

from raytrain.runtime.service.processes import is_alive
from tests.support.disks import hung_disk
from tests.support.service import ENDLESS, LONG, eventually, held

TITLES = {
    "scheduler": "ray::Scheduler",
    "recorder": "ray::Recorder",
    "token-cache": "ray::CacheActor",
    "api": "raytrain.server.serving",
}


def get(service, path):
    request = Request(service.client.url + path, headers={"Authorization": f"Bearer {service.home.token}"})
    return urlopen(request, timeout=120).read().decode()


def health(service):
    return json.loads(get(service, "/api/v1/health"))


def loops(service):
    return {loop["name"]: loop for loop in health(service)["loops"]}


def test_a_kill_switch_on_a_disk_that_hangs_holds_up_no_other_run(service, tmp_path):
    (share := tmp_path / "share").mkdir()
    service.reach(run := service.submit(ENDLESS, f"stop.file={share}/stop"), 1)
    with hung_disk(share):
        eventually(lambda: "cannot be checked" in service.cli("doctor", run).stdout, 40)
        service.finish(service.submit())
        assert f"warning: run {run}: its kill switch" in service.cli("status").stdout
        assert health(service)["healthy"]
    service.until(run, lambda current: not current.warning)
    (share / "stop").touch()
    assert "kill switch" in service.until(run, lambda current: current.state == "stopped").reason


@pytest.mark.parametrize("frozen", [["scheduler", "recorder", "token-cache"], ["api"]], ids=["actors", "api"])
def test_frozen_loops_are_reported_and_restarted_and_their_run_goes_on(service, undisturbed, frozen):
    before = loops(service)
    with held():
        service.reach(run := service.submit(*LONG), 1)
        processes = [process for name in frozen for process in service.processes(TITLES[name])]
        for process in processes:
            process.suspend()
    if "api" not in frozen:
        eventually(lambda: all(loops(service)[name]["state"] == "stalled" for name in frozen), 30)
        assert not health(service)["healthy"]
        assert 'raytrain_loop_stalled{loop="scheduler"} 1' in get(service, "/metrics")
        assert "service" in [finding.code for finding in service.client.diagnosis(run).findings]
    eventually(lambda: not any(map(is_alive, processes)), 60)
    eventually(lambda: {loop["state"] for loop in loops(service).values()} == {"ok"})
    assert {name for name, loop in loops(service).items() if loop["restarts"] > before[name]["restarts"]} == {
        *frozen
    }
    assert f"warning: the {frozen[0]} stalled, and was restarted" in service.cli("status").stdout
    assert service.result(run) == undisturbed
    assert service.client.show(run).attempts == 1
