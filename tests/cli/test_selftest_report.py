"""What `selftest` says of a check that fails, breaks or is skipped."""

import pytest

from raytrain_cli.selftest.report import Failed, SelftestReport, Skipped


@pytest.mark.parametrize(
    ("error", "status"),
    [(None, "passed"), (Failed("no"), "failed"), (OSError("no"), "failed"), (Skipped("no"), "skipped")],
)
def test_a_check_passes_only_if_its_work_returns(error, status):
    def work():
        if error:
            raise error
        return "fine"

    told = []
    assert SelftestReport(told.append).check("a check", work) == (status == "passed")
    assert [check.status for check in told] == [status]
