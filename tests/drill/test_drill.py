import pytest

from tests.drill.course import drill
from tests.support.tools import needs


@needs("weed")
@pytest.mark.timeout(900)
def test_a_short_drill_loses_nothing_changes_nothing_and_leaves_nothing(tmp_path):
    findings = drill(tmp_path, seed=2, runs=4, rounds=1, without={"kill the head"})  # the slowest
    assert findings.problems == []
    assert findings.faults.total() >= 16 and findings.outcomes.keys() >= {"lost", "yielded", "cancelled"}
