"""`raytrain selftest`, on whatever this machine has."""

import json
from pathlib import Path

import pytest
import torch

from tests.support.service import Service

pytestmark = pytest.mark.timeout(900)  # it takes three times as long beside other tests
ON_ANY_MACHINE = {"families", "service", "memory estimate", "ladder", "out of memory", "kill and resume"}
ON_A_GPU = {"driver", "device assert", "1 packed", "4 packed", "16 packed"}


def selftest(user, *options):
    with user.popen("selftest", "--json", *options) as process:
        out, err = process.communicate()
    assert out, err
    return process.returncode, {check["name"]: check for check in json.loads(out)["checks"]}


def having(status, checks):
    return {name for name, check in checks.items() if check["status"] == status}


def test_it_passes_skips_by_name_and_leaves_nothing(tmp_path):
    (temporary := tmp_path / "tmp").mkdir()
    code, checks = selftest(user := Service(tmp_path, env={"TMPDIR": str(temporary)}))
    assert (code, having("failed", checks)) == (0, set()), checks
    assert having("passed", checks) >= ON_ANY_MACHINE and "train.compile is" in checks["ladder"]["detail"]
    assert having("passed" if torch.cuda.is_available() else "skipped", checks) >= ON_A_GPU
    assert not user.home.root.exists() and not list(temporary.glob(".raytrain*"))


def test_it_fails_on_a_planted_fault(tmp_path):
    (planted := tmp_path / "planted.json").write_text('{"always": "wrong"}')
    path = str(Path(__file__).parents[1] / "support/planted")
    user = Service(tmp_path, env={"PYTHONPATH": path, "PLANTED": str(planted)})
    code, checks = selftest(user, "--only", "families")
    assert (code, having("failed", checks)) == (1, {"families"})
    assert "gradients differ from transformers' on the CPU: " in checks["families"]["detail"]
    assert "there are: driver" in user.cli("selftest", "--only", "lader", code=2).stderr
