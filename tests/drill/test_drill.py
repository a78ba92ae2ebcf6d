import pytest

from tests.drill.course import drill
from tests.support.tools import needs


@needs("weed")
@pytest.mark.timeout(1500)
def test_a_short_drill_loses_nothing_changes_nothing_and_leaves_nothing(tmp_path):
    findings = drill(tmp_path, seed=2, runs=4, rounds=1)
    assert findings.problems == []
    assert findings.faults.total() >= 20 and findings.outcomes.keys() >= {"lost", "yielded", "cancelled"}
    assert findings.states["stopped"] and findings.jobs["command"] > 10 and findings.jobs["lease"] > 5
