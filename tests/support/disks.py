"""Disks that are small, or that hang."""

import ctypes
import os
import subprocess
from contextlib import contextmanager

import pytest

MNT_DETACH = 2


@contextmanager
def small_disk(folder, size):
    folder.mkdir(exist_ok=True)
    if subprocess.run(
        ["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], capture_output=True
    ).returncode:
        pytest.skip("mounting a small disk needs root")
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(folder):
    with pytest.raises(OSError), (folder / "filler").open("wb", buffering=0) as filler:
        while True:
            filler.write(bytes(2**20))
    return folder / "filler"


@contextmanager
def hung_disk(folder):
    """A FUSE mount that nobody serves: every look under it waits, as on a share whose server is gone."""
    try:
        device = os.open("/dev/fuse", os.O_RDWR)
    except OSError:
        pytest.skip("a disk that hangs needs /dev/fuse")
    libc, options = ctypes.CDLL(None), f"fd={device},rootmode=40000,user_id=0,group_id=0"
    try:
        if libc.mount(b"hung", bytes(folder), b"fuse", 0, options.encode()):
            pytest.skip("mounting a disk that hangs needs root")
        yield
    finally:
        os.close(device)
        libc.umount2(bytes(folder), MNT_DETACH)
