import pytest

from raytrain.diagnose.logs import read_log
from raytrain.diagnose.report import diagnose


@pytest.fixture
def doctor(tmp_path):
    def read(*parts):
        (tmp_path / "train.log").write_bytes("".join(parts).encode())
        return diagnose(read_log(tmp_path / "train.log"))

    return read
