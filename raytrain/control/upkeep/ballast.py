"""A file that is deleted when the disk fills up, so that the store can still record what happened."""

import shutil

from raytrain.home import Home
from raytrain.utils.files import write_atomically

BALLAST_BYTES = 8 * 2**20


def keep_ballast(home: Home) -> None:
    if not home.ballast.exists() and shutil.disk_usage(home.root).free > 3 * BALLAST_BYTES:
        write_atomically(home.ballast, bytes(BALLAST_BYTES))


def drop_ballast(home: Home) -> None:
    home.ballast.unlink(missing_ok=True)
