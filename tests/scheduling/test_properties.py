"""What must hold in every cycle of any workload."""

from collections import Counter
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raytrain.scheduling import plan
from raytrain.scheduling.ledger import Ledger
from raytrain.scheduling.retry import MAX_RETRIES, RetryDecision, decide_retry
from raytrain.scheduling.simulation.replay import Assumptions, replay
from raytrain.scheduling.simulation.report import ARMS, gpu_nodes, judge, judge_sizes
from raytrain.scheduling.simulation.workload import HOUR, SimulatedRun, half_loaded_lab, seeded_mix
from raytrain.scheduling.snapshot import Device, Node, UserShare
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
    held = {run.id: {*run.slots, *run.lent_slots} if run.elastic else run.slots for run in snapshot.running}
    for resize in decided.resizes:
        held[resize.run] |= set(resize.slots)
    held |= {start.run: start.slots for start in decided.starts}
    owners = {run.id: run.user for run in (*snapshot.running, *snapshot.waiting)}
    for name, user in snapshot.users.items():
        gpus = sum(slot.share for run, slots in held.items() if owners[run] == name for slot in slots)
        assert user.max_gpus is None or gpus <= user.max_gpus + 1e-6
    for slot in (slot for slots in held.values() for slot in slots):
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


elastic_workloads = st.lists(
    st.builds(
        SimulatedRun,
        id=st.just(""),
        user=st.sampled_from("abc"),
        demand=st.builds(
            Demand,
            workers=st.sampled_from([1, 1, 1, 2, 3]),
            cpus=st.sampled_from([0, 0, 1]),
            gpu=st.sampled_from([0.25, 1, 1, 1]),
            gpu_bytes=st.just(1),
            memory_bytes=st.sampled_from([1, 1, 3]),
        ),
        seconds=st.sampled_from([5, 300, 2000, 6000]),
        arrives_at=st.integers(0, 150) | st.integers(0, 5000),
        priority=st.sampled_from(Priority),
        most_workers=st.sampled_from([0, 3, 8, 8]),
    ),
    min_size=3,
    max_size=10,
)
scalings = st.builds(
    Assumptions, efficiency=st.sampled_from([0.4, 0.6, 0.9, 1]), serial_share=st.sampled_from([0, 0.1, 0.4])
)


def without_loans(snapshot):
    return replace(snapshot, running=[replace(run, elastic=None) for run in snapshot.running])


@given(st.lists(st.integers(3, 8), min_size=1, max_size=2), elastic_workloads, scalings, st.booleans())
def test_elastic_runs_overcommit_nothing_starve_nobody_and_come_to_rest(gpus, workload, assume, is_limited):
    nodes = [
        Node(str(n), 8, tuple(Device(i, "A", 16) for i in range(count)), memory_bytes=24)
        for n, count in enumerate(gpus)
    ]
    runs = [replace(run, id=str(n)) for n, run in enumerate(workload)]
    companies, tried = [], Counter()

    def checked(snapshot, now):
        if is_limited:
            snapshot = replace(snapshot, users=snapshot.users | {"a": UserShare(max_gpus=3)})
        decided = checked_plan(snapshot, now)
        by_id = {run.id: run for run in snapshot.running}
        company = (by_id.keys(), {run.id for run in snapshot.waiting})
        if company not in companies[-1:]:
            companies.append(company)
            tried.clear()
        for resize in decided.resizes:
            run = by_id[resize.run]
            assert resize.slots[: len(run.slots)] == run.slots
            assert len(resize.slots) in run.elastic.sizes
            assert len({slot.node for slot in resize.slots}) == len({slot.node for slot in run.slots})
            # Until another run comes, starts or ends, it passes each size once and comes back to it once.
            tried[run.id, len(resize.slots)] += 1
            assert tried[run.id, len(resize.slots)] <= 2
        plain = plan(without_loans(snapshot), now)
        if not plain.preemptions:
            assert not decided.preemptions, "a run was preempted for what a loan holds"
        if not plain.demand:
            assert not decided.demand, "the autoscaler was asked for what a loan holds"
        return decided

    outcome = replay(sorted(runs, key=lambda run: run.arrives_at), nodes, checked, assume)
    assert outcome.ended_at.keys() == {run.id for run in runs}


def test_auto_halves_the_long_runs_of_a_half_loaded_lab_and_keeps_short_ones_from_waiting():
    runs = half_loaded_lab(0, runs_each=16)
    one, two, auto = (judge_sizes(runs, gpu_nodes(1, 8), workers, Assumptions()) for workers in (1, 2, None))
    assert auto.long_turnaround < min(one.long_turnaround / 2, two.long_turnaround)
    assert auto.short_wait <= max(one.short_wait, Assumptions.checkpoint_seconds)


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
