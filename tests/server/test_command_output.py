"""What a sent command wrote, from the service's own node to the user. The test acts as its keeper."""

import fcntl
import os
import shutil
import time
from pathlib import Path

import pytest

from raytrain import BadInput, Client, RaytrainError
from raytrain.client.command_output import fetch_output
from raytrain.control.runs.command_output import unfetched_output
from raytrain.home import Service
from raytrain.runtime.cluster.machines import Machine
from raytrain.runtime.scheduler.command_output import OutputCollector, node_copy_of
from raytrain.runtime.worker.written_files import record_sent_files
from raytrain.scheduling.snapshot import Node
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome, Slot
from tests.support.relay import served


def machine_of(node_id, host):
    return Machine(
        node=Node(node_id, cpus=4),
        host=host,
        total_cpus=4,
        total_gpus=0,
        allowed_devices=(),
        is_head=True,
        is_leaving=False,
    )


BOX = machine_of("n", "box")


@pytest.fixture
def client(home, store):
    home.note_service(Service("http://127.0.0.1:1", 1, "mark", str(home.root), {}))
    with served(home) as port, home.service_lock.open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield Client(f"http://127.0.0.1:{port}", home.token)


@pytest.fixture
def run(client, store, tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    run = client.run(["true"], anywhere=True).id
    store.runs.transition(run, Trigger.READY, None)
    return run


@pytest.fixture
def attempt(home, store, run):
    """A function that runs one more attempt, which writes these files, and returns its folder on the node."""

    def attempt(files, trigger=Trigger.SUCCEED):
        started = store.attempts.start(run, "", [Slot("n", 1)], "here")
        folder = node_copy_of(home, started.run, started.number, stored_folder=None).path
        (folder / "work").mkdir(parents=True)
        (folder / "work/train.py").write_text("sent")
        record_sent_files(folder)
        store.command_outputs.note_folder(started, "box", None, str(folder))
        for name, content in files.items():
            (folder / "work" / name).parent.mkdir(exist_ok=True)
            (folder / "work" / name).write_bytes(content)
        store.attempts.close(started, Outcome.FINISHED, None, time.time())
        store.runs.transition(run, trigger, None)
        return folder

    return attempt


@pytest.fixture
def collect(home, store):
    def collect(machine=BOX):
        for _ in store.command_outputs.left_on_nodes():
            collector = OutputCollector(home, store, "n")
            collector.advance([machine])
            for thread in collector._threads.values():
                thread.result()

    return collect


def fetch(client, run, folder):
    paths = fetch_output(client._connection, run, folder)
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def test_each_attempts_new_files_come_whole_and_count_as_fetched(
    client, store, run, attempt, collect, tmp_path
):
    large = os.urandom(2**23 + 5)
    first = attempt({"log": b"first"}, Trigger.REQUEUE)
    second = attempt(
        {"log": b"second", "out/é\udcff": large, "__pycache__/x.pyc": b"", "env/pyvenv.cfg": b""}
    )
    assert "whatever it wrote on box" in unfetched_output(store, run)
    collect()
    assert not first.exists()
    assert not second.exists()
    assert unfetched_output(store, run).startswith("3 files")
    expected = {"log": b"second", "out/é\udcff": large, "attempt-1/log": b"first"}
    for _ in range(2):
        assert fetch(client, run, tmp_path / "got") == expected
    assert unfetched_output(store, run) is None


def test_a_users_own_file_is_not_overwritten(client, store, run, attempt, collect):
    attempt({"a": b"new", "train.py": b"edit"})
    collect()
    Path("train.py").write_text("mine")
    with pytest.raises(BadInput, match=r"holds another train\.py"):
        fetch(client, run, Path.cwd())
    assert [path.name for path in Path().iterdir()] == ["train.py"]
    assert unfetched_output(store, run)


def test_output_stays_on_its_node_until_it_can_be_brought(
    client, run, attempt, collect, tmp_path, monkeypatch
):
    folder = attempt({"model": b"weights"})
    collect(machine_of("m", "other"))
    with pytest.raises(RaytrainError, match=f"box:{folder}/work: that node is not in the cluster"):
        fetch(client, run, tmp_path / "got")
    with monkeypatch.context() as patch:
        nearly_full = shutil.disk_usage(tmp_path)._replace(free=10)
        patch.setattr(shutil, "disk_usage", lambda _: nearly_full)
        collect()
    with pytest.raises(RaytrainError, match="free on the service's disk"):
        fetch(client, run, tmp_path / "got")
    with monkeypatch.context() as patch:
        patch.setattr("raytrain.runtime.scheduler.command_output.read_block", lambda *_: b"garbled")
        collect()
    with pytest.raises(RaytrainError, match="model did not arrive as it is"):
        fetch(client, run, tmp_path / "got")
    collect()
    assert fetch(client, run, tmp_path / "got") == {"model": b"weights"}


def test_a_copy_is_left_alone_while_its_command_may_write(attempt, collect, monkeypatch):
    monkeypatch.setattr("raytrain.runtime.scheduler.command_output.LIST_TRIES", 1)
    folder = attempt({"model": b"half"})
    with (folder / "lock").open("a") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        collect()
    assert (folder / "work/model").exists()
    assert (folder / "dismissed").exists()


def test_removing_the_run_frees_the_copy_on_its_node(api, store, run, attempt, collect):
    folder = attempt({"model": b"weights"})
    api.delete(f"/runs/{run}").raise_for_status()
    collect()
    assert not folder.exists()
    assert store.command_outputs.of(run) == []


def test_a_copy_that_was_cut_short_is_not_taken_for_the_whole(client, home, run, attempt, collect, tmp_path):
    attempt({"a": b"1", "b": b"2"})
    collect()
    os.truncate(home.outputs(run) / "attempt-1.tar", 1024)
    with pytest.raises(RaytrainError, match="only 1 of its 2 files"):
        fetch(client, run, tmp_path / "got")


def test_a_command_that_has_not_ended_says_so(client, run, tmp_path):
    with pytest.raises(RaytrainError, match="has not ended"):
        fetch(client, run, tmp_path / "got")
