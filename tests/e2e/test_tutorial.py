"""The tutorial's blocks, run in their order in an empty folder and an empty home."""

import os
import subprocess
import sys
from pathlib import Path

from tests.manual.pages import ROOT, blocks_of
from tests.support.service import AS_INSTALLED, NO_REAL_GPUS


def test_the_tutorial_works_as_it_is_written(tmp_path):
    env = (
        os.environ
        | NO_REAL_GPUS
        | AS_INSTALLED
        | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    )

    def run(language, code):
        command = ["python", "-c", code] if language == "python" else ["bash", "-ec", code]
        done = subprocess.run(command, env=env, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, f"{code}\n{done.stderr}"
        assert "Traceback" not in done.stderr, f"{code}\n{done.stderr}"
        return done.stdout

    try:
        said = "".join(
            run(each.info, each.content) for each in blocks_of(ROOT / "docs/tutorial.md", "sh", "python")
        )
    finally:
        run("sh", "raytrain down")
    assert "Best: optimizer.lr=0.01" in said
    assert "Exported step 400" in said
    assert said.count("The for statement") == 2
    assert (tmp_path / "curve.csv").read_text().startswith("step,loss")
