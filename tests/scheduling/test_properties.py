"""What must hold in every cycle of any workload."""

from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.scheduling import plan
from raytrain.scheduling.ledger import Ledger
from raytrain.scheduling.retry import MAX_RETRIES, RetryDecision, decide_retry
from raytrain.scheduling.simulation.replay import Assumptions, replay
from raytrain.scheduling.simulation.report import ARMS, gpu_nodes, judge
from raytrain.scheduling.simulation.workload import HOUR, SimulatedRun, seeded_mix
from raytrain.scheduling.snapshot import Device, Node
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Demand, Outcome, Priority

devices = st.lists(
    st.tuples(st.sampled_from(["A", "B"]), st.sampled_from([16, 40]), st.sampled_from([0, 0, 7])), max_size=3
)
clusters = st.lists(st.tuples(st.integers(1, 4), devices), min_size=1, max_size=3)
demands = st.builds(Demand, st.integers(1, 3), st.integers(1, 3), memory_bytes=st.integers(1, 8)) | st.builds(
    Demand,
    *(
        st.sampled_from([1, 1, 1, 2, 3]),
        st.sampled_from([0, 0, 1]),
        st.sampled_from([0.1, 1 / 3, 0.5, 0.75, 1]),
    ),
    *(st.sampled_from([1, 5, 12]), st.sampled_from([None, None, "A"])),
    memory_bytes=st.integers(1, 8),
)
workloads = st.lists(
    st.tuples(
        *(st.sampled_from("abc"), demands, st.sampled_from([5, 100, 700, 3000]), st.integers(0, 3000)),
        *(st.sampled_from(Priority), st.sampled_from([0.2, 1, 5])),
    ),
    min_size=8,
    max_size=25,
)


def checked_plan(snapshot, now):
    decided, asked = plan(snapshot, now), {run.id: run.demand for run in snapshot.waiting}
    assert decided == plan(snapshot, now)
    assert sorted(each.run for each in (*decided.starts, *decided.waits)) == sorted(asked)
    assert all(wait.reason for wait in decided.waits)
    for pool in {(demand.gpu > 0, demand.gpu_type) for demand in asked.values()}:
        alike = [
            wait for wait in decided.waits if (asked[wait.run].gpu > 0, asked[wait.run].gpu_type) == pool
        ]
        expected = [wait.expected_start for wait in alike if wait.expected_start]
        assert expected == sorted(expected)
    for start in decided.starts:
        demand = asked[start.run]
        assert len(start.slots) == demand.workers
        assert not demand.gpu or len({(slot.node, slot.device) for slot in start.slots}) == demand.workers
        assert all(
            slot.share > demand.gpu - 1e-3 and slot.gpu_bytes >= demand.gpu_bytes for slot in start.slots
        )
    used = Counter()
    for slot in (slot for each in (*snapshot.running, *decided.starts) for slot in each.slots):
        used.update(
            {
                slot.node: slot.cpus,
                (slot.node, "memory"): slot.memory_bytes,
                (slot.node, slot.device): slot.share,
                (slot.node, slot.device, "bytes"): slot.gpu_bytes,
            }
        )
    for node in snapshot.nodes:
        assert used[node.id] <= node.cpus and used[node.id, "memory"] <= node.memory_bytes
        for device in node.devices:
            assert used[node.id, device.index] <= 1 + 1e-9
            assert used[node.id, device.index, "bytes"] <= device.memory_bytes - device.foreign_bytes
    assert snapshot.running or decided.starts or not asked, "the whole cluster idles while a run waits"
    assert now < 100 * HOUR
    return decided


@pytest.mark.long
@given(clusters, workloads)
def test_no_device_is_overcommitted_no_gang_is_partial_and_every_run_finishes(cluster, workload):
    nodes = [
        Node(str(n), cpus, tuple(Device(i, *d) for i, d in enumerate(gpus)), memory_bytes=6 + 4 * n)
        for n, (cpus, gpus) in enumerate(cluster)
    ]
    runs = [
        SimulatedRun(str(n), *fields) for n, fields in enumerate(workload) if Ledger(nodes).find(fields[1])
    ]
    outcome = replay(sorted(runs, key=lambda run: run.arrives_at), nodes, checked_plan)
    assert outcome.makespan >= max((run.arrives_at + run.seconds for run in runs), default=0)


@pytest.mark.parametrize("demand", [Demand(gpu=1), Demand(workers=2, gpu=1)])
@pytest.mark.parametrize("rival", ["same user", "another user"])
def test_an_endless_stream_of_urgent_small_runs_starves_nobody(demand, rival):
    stream = [SimulatedRun(str(n), rival, Demand(gpu=0.5), 800, 240 * n, Priority.HIGH) for n in range(330)]
    humble = SimulatedRun("humble", "same user", demand, 1800, 1000, Priority.LOW)
    runs = sorted([*stream, humble], key=lambda run: run.arrives_at)
    assert replay(runs, gpu_nodes(1, 2), plan).waits["humble"] < 13 * HOUR < stream[-1].arrives_at


@pytest.mark.long
def test_the_policy_meets_its_targets_on_the_seeded_mix():
    runs, nodes = seeded_mix(0), gpu_nodes(4, 4)
    baseline, *ours = (judge(runs, nodes, decide, Assumptions(packing)) for decide, packing in ARMS.values())
    assert len(runs) == 1000
    for figures in ours:
        assert (
            figures.allocated > 0.95
            and figures.short_wait < baseline.short_wait / 5
            and figures.unfairness < 0.1
        )


def test_only_faults_of_the_machine_cost_a_retry_and_they_back_off():
    verdicts = [decide_retry(Outcome.LOST, "gone", failures) for failures in range(MAX_RETRIES + 1)]
    assert [verdict.backoff_seconds for verdict in verdicts[:-1]] == [1, 3, 9, 27, 60]
    assert verdicts[-1].trigger is Trigger.FAIL and "gone" in verdicts[-1].reason
    preempted = decide_retry(Outcome.YIELDED, None, MAX_RETRIES)
    assert preempted == RetryDecision(Trigger.REQUEUE, None, MAX_RETRIES, 0)
