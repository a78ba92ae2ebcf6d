import subprocess
import sys

from raytrain.utils.scratch import clear_abandoned, scratch_folder

_DIES_IN_ITS_FOLDER = """
import os, pathlib, sys
from raytrain.utils.scratch import scratch_folder, scratch_name
(pathlib.Path(sys.argv[1]) / scratch_name()).touch()
with scratch_folder(pathlib.Path(sys.argv[1])) as folder:
    (folder / "weights").touch()
    os._exit(1)
"""


def test_only_what_a_dead_process_of_this_machine_left_is_cleared(tmp_path):
    others = {tmp_path / name for name in (".raytrain@elsewhere@99999999-0", ".hidden")}
    for path in others:
        path.touch()
    subprocess.run([sys.executable, "-c", _DIES_IN_ITS_FOLDER, tmp_path])
    with scratch_folder(tmp_path) as in_use:
        assert len(list(tmp_path.iterdir())) == 5
        clear_abandoned(tmp_path, tmp_path / "absent")
        assert set(tmp_path.iterdir()) == others | {in_use}
    assert set(tmp_path.iterdir()) == others
