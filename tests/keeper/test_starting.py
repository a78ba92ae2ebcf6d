"""Starting the keeper of a command that was sent to a node."""

import io
import tarfile

import msgspec
import psutil

from raytrain.handover import KEEPER_MODULE, REPORT_FILE
from raytrain.runtime.worker.sent_commands import KeeperRequest, poll_keeper
from raytrain.runtime.worker.written_files import NodeCopy
from raytrain.types.commands import Holding, StatusReport
from tests.support.service import eventually


def keepers_among(processes):
    return [each for each in processes if each.status() != "zombie" and KEEPER_MODULE in each.cmdline()]


def test_it_outlives_a_ray_worker_that_ends_right_after_the_task(tmp_path, monkeypatch):
    monkeypatch.setenv("RAYTRAIN_NODE_CACHE", str(tmp_path))
    snapshot = io.BytesIO()
    tarfile.open(fileobj=snapshot, mode="w").close()
    copy = NodeCopy("copy", None)
    earlier = keepers_among(psutil.Process().children())
    poll_keeper(Holding(None, "host", []), KeeperRequest(copy, "run", ["true"], snapshot.getvalue(), None))
    # Ray does this to a worker's children.
    for child in set(keepers_among(psutil.Process().children())) - set(earlier):
        child.kill()
    eventually((copy.path / REPORT_FILE).exists, seconds=60)
    report = msgspec.json.decode((copy.path / REPORT_FILE).read_bytes(), type=StatusReport)
    pid, _ = report.keeper.process
    keeper = psutil.Process(pid)
    assert keepers_among([keeper]) == [keeper]
    keeper.kill()
