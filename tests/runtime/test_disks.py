"""A full disk is known by its error's code, and a home is never on a network file system."""

import errno
import sqlite3
from types import SimpleNamespace

import numpy as np
import psutil
import pyarrow as pa
import pytest
from safetensors.numpy import save_file

from raytrain.errors import BadInput, DataError, Outage
from raytrain.home import Home
from raytrain.runtime.service import launcher
from raytrain.runtime.worker.endings import ending_of
from raytrain.utils.files import is_disk_full
from tests.support.disks import small_disk


def raised_from(error, cause):
    error.__cause__ = cause
    return error


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("API quota exceeded"),
        OSError("429: quota exceeded"),
        ValueError("No space left in the buffer"),
        DataError('line 3: "my disk is full (os error 28)"'),
        raised_from(Outage("the archive cannot be used"), OSError(errno.ENOSPC, "No space left on device")),
    ],
)
def test_words_do_not_make_a_full_disk(error):
    assert not is_disk_full(error)


def test_words_do_not_make_a_lack_of_memory():
    assert ending_of(ValueError("the retrieval index is out of memory slots")).outcome == "failed"
    assert ending_of(RuntimeError("CUDA out of memory. Tried to allocate 2 GiB")).outcome == "out_of_memory"


def test_each_librarys_error_on_a_really_full_disk_is_known(tmp_path):
    writers = [
        lambda path: path.write_bytes(bytes(2**21)),
        lambda path: save_file({"weights": np.zeros(2**18)}, path),
        lambda path: pa.OSFile(str(path), "wb").write(bytes(2**21)),
        lambda path: sqlite3.connect(path).execute("CREATE TABLE t AS SELECT zeroblob(2000000)"),
    ]
    with small_disk(tmp_path / "disk", 2**20) as disk:
        for write in writers:
            with pytest.raises(Exception, match=r"space|full") as caught:
                write(disk / "file")
            assert is_disk_full(caught.value)
            assert is_disk_full(raised_from(DataError("cannot write the shard"), caught.value))
            (disk / "file").unlink(missing_ok=True)


@pytest.fixture
def share(tmp_path, monkeypatch):
    """The table of mounts as a lab's machine has it, with a local disk mounted inside the share."""
    mounts = {"/": "ext4", tmp_path / "share": "nfs4", tmp_path / "share/local": "xfs"}
    table = [SimpleNamespace(mountpoint=str(path), fstype=kind) for path, kind in mounts.items()]
    monkeypatch.setattr(psutil, "disk_partitions", lambda all: table)
    monkeypatch.setattr(launcher, "_spawn", lambda *_: pytest.fail("the service was started"))
    (tmp_path / "share").mkdir()
    return tmp_path / "share"


def test_up_refuses_a_home_on_a_network_file_system_with_the_remedy(share, tmp_path):
    (tmp_path / "link").symlink_to(share)
    for root in (share / "ann/raytrain", tmp_path / "link/raytrain"):
        with pytest.raises(BadInput, match=r"network file system \(nfs4\).*Set RAYTRAIN_HOME.*--archive"):
            launcher.start(Home(root))
    assert list(share.iterdir()) == []
    Home(share / "local/raytrain").create()
    Home(tmp_path / "shared-nothing").create()


def test_a_home_that_is_on_one_already_is_to_be_moved(share):
    (share / "store.db").write_bytes(b"as it was")
    with pytest.raises(BadInput, match="move it to a local disk"):
        launcher.start(Home(share))
    assert (share / "store.db").read_bytes() == b"as it was"
