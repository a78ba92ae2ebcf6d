"""Commands through a moved home, a renamed host and systemd, on a real service with two logical GPUs."""

import os
from pathlib import Path

import psutil
import pytest

from raytrain.home import Home
from raytrain.runtime.service.processes import is_alive
from tests.support.commands import UNTIL_TOLD, begun, ended, output, sh
from tests.support.ports import free_port
from tests.support.service import NO_REAL_GPUS, RAYTRAIN, Service, eventually, titled
from tests.support.systemd import user_manager

SIZE = "--cpus", 3, "--gpus", 2
# The machine keeps its own name. This one resolves without a name server.
RENAMED = "unshare", "--uts", "sh", "-c", 'hostname localhost && exec "$@"', "sh"
needs_root = pytest.mark.skipif(os.getuid() != 0, reason="a namespace of its own needs root")


@pytest.fixture(scope="module")
def _service(tmp_path_factory):
    home = tmp_path_factory.mktemp("before") / "home"
    with Service(tmp_path_factory.mktemp("housekeeping"), home, env=NO_REAL_GPUS) as service:
        service.up(*SIZE).client.change_settings(warm_seconds=0)  # nothing trains here
        yield service


@pytest.fixture
def service(_service):
    yield _service
    for run in _service.client.runs(["preparing", "queued", "running"]):
        _service.client.cancel(run.id)


def held(service, name, *options):
    """A command that runs until `release`, and its process."""
    run = sh(service, f"echo once; {UNTIL_TOLD.format(service.folder / name)}", *options)
    return run, psutil.Process(begun(service, run).workers[0].pid)


def release(service, name):
    (service.folder / f"{name}.go").touch()


def closed(service, run):
    return eventually(lambda: (current := service.client.show(run)).has_ended and current, 60)


def test_commands_that_run_or_wait_go_on_in_a_home_that_has_moved(service, tmp_path_factory):
    own, process = held(service, "moved", "--gpus", 1)
    sent, sent_process = held(service, "moved", "--gpus", 1, "--anywhere")
    waiting = [sh(service, "echo once", "--gpus", 2, *how) for how in ([], [], ["--anywhere"])]
    service.cli("down")
    old = service.home.root
    service.home = Home(old.rename(tmp_path_factory.mktemp("after") / "home"))
    service.env["RAYTRAIN_HOME"] = str(service.home.root)
    Home(old).create()  # as any command with the old setting would
    service.up(*SIZE)
    service.until(waiting[0], lambda run: run.place)
    assert is_alive(process)
    assert is_alive(sent_process)
    release(service, "moved")
    for run in (own, sent, *waiting):
        assert closed(service, run).state == "succeeded"
        assert output(service, run).count("once") == 1


def test_a_command_outlives_a_home_that_is_missing_for_a_while(service):
    run, process = held(service, "missing")
    service.cli("down")
    away = service.home.root.rename(service.home.root.with_name("away"))
    try:
        with pytest.raises(psutil.TimeoutExpired):
            process.wait(6)
    finally:
        away.rename(service.home.root)
        service.up(*SIZE)
    release(service, "missing")
    assert closed(service, run).state == "succeeded"


@needs_root
def test_a_renamed_host_keeps_its_grants_and_its_waiting_commands(service):
    failed = ended(service, sh(service, "test -e renamed.go")).id
    holder, _ = held(service, "renamed", "--gpus", 2)
    waiting = sh(service, "true", "--gpus", 1)
    service.cli("down")
    service.prefix = RENAMED
    service.up(*SIZE)
    later = sh(service, "true", "--gpus", 1)
    eventually(lambda: (run := service.client.show(later)).place or run.attempts)
    assert service.client.show(later).attempts == 0
    assert {(each.host, *each.runs) for each in service.client.status().workers if each.runs} == {
        ("localhost", holder)
    }
    release(service, "renamed")
    service.cli("retry", failed)
    service.prefix = ()
    under_another_name = sh(service, "true")  # as after a rename while the service is up
    for run in (holder, waiting, later, failed, under_another_name):
        assert closed(service, run).state == "succeeded"


@pytest.mark.parametrize("damage", ["gone", "garbled"])
def test_a_sent_command_whose_upload_is_lost_gives_its_gpus_back(service, damage):
    held(service, damage, "--gpus", 2)
    run = sh(service, "true", "--gpus", 2, "--anywhere")
    upload = Path(service.client.show(run).spec["snapshot"]).resolve()
    upload.unlink()
    if damage == "garbled":
        upload.write_text("no tar file")
    release(service, damage)
    assert "its folder" in closed(service, run).reason
    assert closed(service, sh(service, "true", "--gpus", 2)).state == "succeeded"
    service.cli("wait", run, code=1)
    service.client._call(dict, "DELETE", f"/runs/{run}")


def test_a_sent_command_whose_news_is_damaged_still_ends(service):
    run, process = held(service, "news", "--gpus", 2, "--anywhere")
    news = Path(process.cwd()).with_name("news")
    news.unlink()
    keeper = process.parents()[1]
    keeper.kill()
    eventually(lambda: not is_alive(keeper))
    news.write_text("{")
    assert closed(service, run).state == "failed"
    assert not is_alive(process)


def test_waiting_commands_share_one_python_and_keep_their_own_settings(service):
    held(service, "queue", "--gpus", 2)
    runs = []
    for number in range(5):
        service.prefix = ("sh", "-c", f'umask 00{number} && OWN={number} exec "$@"', "sh")
        runs.append(sh(service, "echo $OWN $(umask)", "--gpus", 2))
    service.prefix = ()

    def waiting():
        found = {}
        for keeper in titled(psutil.process_iter(["name", "environ"]), "-m raytrain.keeper"):
            environment = keeper.info["environ"] or {}  # It may have ended meanwhile.
            if environment.get("RAYTRAIN_HOME") == str(service.home.root) and "OWN" in environment:
                found[int(environment["OWN"])] = keeper
        return found

    def awake():
        return [number for number, keeper in waiting().items() if keeper.info["name"] != "sh"]

    (first,) = eventually(lambda: len(found := awake()) == 1 and found, 30)
    waiting()[first].kill()  # Another takes its place.
    (second,) = eventually(lambda: len(found := awake()) == 1 and found != [first] and found, 30)
    cancelled = min(set(range(5)) - {first, second})
    service.client.cancel(runs[cancelled])
    eventually(lambda: cancelled not in waiting(), 30)
    release(service, "queue")
    for number in set(range(5)) - {first, cancelled}:
        assert closed(service, runs[number]).state == "succeeded"
        assert output(service, runs[number]) == [f"{number} 000{number}"]
    assert "its keeper was killed" in closed(service, runs[first]).reason
    eventually(lambda: not waiting(), 30)


def test_what_a_sent_command_wrote_is_fetched_and_its_node_is_freed(service, tmp_path):
    script = (
        "mkdir -p out/deep; echo model > out/deep/weights; echo more >> tiny.yaml; ln -s out latest; exit 3"
    )
    run = sh(service, script, "--anywhere")
    ended(service, run)
    service.cli("files", run, tmp_path / "got")
    assert sorted(path.name for path in (tmp_path / "got").iterdir()) == ["latest", "out", "tiny.yaml"]
    assert (tmp_path / "got/latest/deep/weights").read_text() == "model\n"
    assert (tmp_path / "got/tiny.yaml").read_text() == service.spec.read_text() + "more\n"
    eventually(lambda: not list(Path(os.environ["RAYTRAIN_NODE_CACHE"]).glob(f"commands/*-{run}-*")), 30)


@needs_root
def test_systemctl_restart_with_the_shipped_unit_leaves_a_sent_command_running(tmp_path):
    service = Service(tmp_path, env=NO_REAL_GPUS)
    port = free_port()
    lines = (Path(__file__).parents[2] / "cluster/raytrain.service").read_text().splitlines()
    of_a_system = ("User=", "Environment", "StateDirectory", "LimitNOFILE=")
    unit = "\n".join(line for line in lines if not line.startswith(of_a_system))
    unit = unit.replace("/opt/raytrain/bin/raytrain", RAYTRAIN).replace("8400", f"{port} --cpus 1 --gpus 0")

    def until_up():
        eventually(service.home.running_service)
        service.up()

    with service, user_manager({"raytrain.service": unit}, service.env) as systemctl:
        systemctl("start", "raytrain")
        until_up()
        (tmp_path / "code").mkdir()
        service.folder = tmp_path / "code"
        run, process = held(service, "restart", "--anywhere")
        before = service.processes()
        systemctl("restart", "raytrain")
        assert is_alive(process)
        assert not any(map(is_alive, before))
        until_up()
        release(service, "restart")
        assert closed(service, run).state == "succeeded"
        assert output(service, run).count("once") == 1
        before = service.processes()
        systemctl("kill", "--kill-whom=main", "--signal=KILL", "raytrain")
        eventually(lambda: not any(map(is_alive, before)))
