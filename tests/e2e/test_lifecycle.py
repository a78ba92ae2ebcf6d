"""Starting, stopping and losing the whole service."""

import asyncio
import ipaddress
import json

import psutil

from raytrain.runtime.service.environment import ray_folder
from raytrain.runtime.service.processes import is_alive
from tests.support.disks import fill, small_disk
from tests.support.ports import free_port
from tests.support.screens import drive, until
from tests.support.service import AS_INSTALLED, LONG, Service, eventually, held


def test_racing_submits_start_one_service_and_runs_outlive_down_and_a_kill(
    tmp_path, service, undisturbed, monkeypatch
):
    folder = tmp_path / ("a long folder name " * 8).strip()
    folder.mkdir()
    with Service(folder, env=AS_INSTALLED) as own:
        with held():
            submits = [
                own.popen("submit", own.spec, *changes, "--json") for changes in (LONG, ["name=short"])
            ]
            run, short = (json.loads(process.communicate()[0])["id"] for process in submits)
            assert (
                len(own.processes("raytrain.runtime.service.supervisor"))
                == len(own.processes("gcs/gcs_server"))
                == 1
            )
            own.up().finish(short)
            own.reach(run, 1)
            assert not own.processes("log_monitor")

            started = psutil.Process(own.home.last_service().pid).children(recursive=True)
            sockets = [each for process in started if is_alive(process) for each in process.net_connections()]
            hosts = {
                ipaddress.ip_address(end.ip) for each in sockets for end in (each.laddr, each.raddr) if end
            }
            assert hosts
            assert all((getattr(host, "ipv4_mapped", None) or host).is_loopback for host in hosts)

            own.cli("down")
            assert not any(map(is_alive, started))
            assert not own.processes()
            assert not ray_folder(own.home.last_service().mark).exists()
            service.finish(service.submit())  # another home's service was not touched

            stopped = own.json("show", run)
            assert stopped["state"] == "queued"
            assert f"checkpoint of step {stopped['step']}" in own.cli("logs", run).stdout
            assert "raytrain up" in own.cli("wait", run, code=1).stderr

            async def watch_through_the_restart(pilot):
                await until(pilot, "The service is not running")
                await asyncio.to_thread(own.up)
                await until(pilot, f"({run})  running")

            monkeypatch.setenv("RAYTRAIN_HOME", str(own.home.root))
            drive(run, watch_through_the_restart)
            own.reach(run, stopped["step"] + 2)
            for process in own.processes():
                process.kill()
        assert own.up().result(run) == undisturbed
        history = own.client.show(run).history
        assert [attempt.outcome for attempt in history] == ["yielded", "interrupted", "finished"]
        assert history[1].first_step == stopped["step"]


def test_a_full_disk_pauses_the_run_and_keeps_its_checkpoint(tmp_path, undisturbed):
    """Only the runs' folder fills, or the ballast might make room for the rest. The drill fills the home."""
    (tmp_path / "home").mkdir(mode=0o700)
    with small_disk(tmp_path / "home" / "runs", "16m") as disk, Service(tmp_path) as own:
        own.up("--cpus", 1, "--gpus", 0)
        with held():
            run = own.submit(*LONG)
            own.reach_checkpoint(run)
            filler = fill(disk)
        reason = own.until(run, lambda r: r.state == "paused").reason
        assert "the disk is full on the service's machine" in reason
        assert f"checkpoint of step {own.client.export(run, tmp_path / 'kept')} is kept" in reason
        filler.unlink()
        own.cli("resume", run)
        assert own.result(run) == undisturbed


def test_in_the_foreground_sigterm_stops_the_service(tmp_path):
    with Service(tmp_path) as own, own.popen("up", "--foreground", "--cpus", 0, "--gpus", 0) as process:
        assert "is up" in process.stdout.readline()
        assert own.json("status")["queued"] == []
        process.terminate()
        assert process.wait() == 0
        assert not own.processes()


def test_up_tries_again_when_ray_is_too_slow_to_start(tmp_path):
    with Service(tmp_path) as own, own.popen("up", "--cpus", 1, "--gpus", 0) as process:
        (raylet,) = eventually(
            lambda: own.home.last_service() and own.processes("raylet/raylet"), pause=0.001
        )
        raylet.suspend()  # as on a machine too busy to run it
        out, err = process.communicate()
        assert process.returncode == 0, err
        assert "is up" in out, err
        assert "tried again (2 of 3)" in err, err
        assert not is_alive(raylet)
        assert [each.nice() for each in own.processes("ray::Scheduler")] == [psutil.Process().nice()]


def test_a_dead_ray_address_is_refused(tmp_path):
    with Service(tmp_path) as own:
        assert (
            "no Ray cluster answers"
            in own.cli("up", "--ray-address", f"127.0.0.1:{free_port()}", code=1).stderr
        )
        assert own.home.running_service() is None


def test_a_running_service_is_not_resized_silently(service):
    assert "raytrain down" in service.cli("up", "--cpus", 7, code=1).stderr
