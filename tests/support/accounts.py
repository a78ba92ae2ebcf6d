"""Runs a program as another Unix account: python accounts.py ACCOUNT COMMAND..., inside `unshare --mount`.

Python and the checkout may lie under a folder that only root can enter. In this mount namespace alone,
an open folder with just those stands in its place.
"""

import os
import pwd
import subprocess
import sys
from pathlib import Path

PREFIX = ("unshare", "--mount", sys.executable, __file__)


def _open_the_way_to(folders):
    handles = {folder: os.open(folder, os.O_PATH) for folder in folders}
    for folder, handle in handles.items():
        for closed in [
            each for each in folder.parents[::-1] if each.exists() and not each.stat().st_mode & 1
        ][:1]:
            subprocess.run(["mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", closed], check=True)
        if not folder.exists():
            folder.mkdir(parents=True)
            source = f"/proc/{os.getpid()}/fd/{handle}"
            subprocess.run(["mount", "--no-canonicalize", "--bind", source, folder], check=True)


if __name__ == "__main__":
    _open_the_way_to(
        [Path(each).resolve() for each in (Path(__file__).parents[2], sys.base_prefix, sys.prefix)]
    )
    account = pwd.getpwnam(sys.argv[1])
    os.setgroups([])
    os.setgid(account.pw_gid)
    os.setuid(account.pw_uid)
    os.execv(sys.argv[2], sys.argv[2:])
