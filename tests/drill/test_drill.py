import pytest

from tests.drill.course import drill
from tests.support.tools import needs

# Each has a test of its own in tests/e2e, and CI has no time to meet them twice.
TESTED_ALONE = {
    *(f"kill the {part}" for part in ("scheduler", "recorder", "token cache", "API")),
    *("kill a worker", "freeze a worker", "hang the scheduler", "stop the archive", "pass a memory cap"),
    *("stop", "pause", "preempt", "cancel"),
}
# Each of these waits for a gang of its own to start.
TOO_SLOW = {
    *("kill a rank of a growth", "kill the scheduler in a growth"),
    *("kill a worker in a growth's pause", "kill a rank of a shrink"),
}


@needs("weed")
@pytest.mark.timeout(1500)
def test_a_short_drill_loses_nothing_changes_nothing_and_leaves_nothing(tmp_path):
    findings = drill(tmp_path, seed=2, runs=3, rounds=1, without=TESTED_ALONE | TOO_SLOW)
    assert findings.problems == []
    assert findings.faults.total() >= 10
    assert findings.outcomes.keys() >= {"lost", "cancelled"}
    assert findings.states["stopped"]
    assert findings.jobs["command"] > 4
    assert findings.jobs["lease"] > 2
