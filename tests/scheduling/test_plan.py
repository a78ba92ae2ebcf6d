"""The policy, scenario by scenario."""

from dataclasses import replace

import pytest

from raytrain.scheduling import plan
from raytrain.scheduling.scaling import nodes_for
from raytrain.scheduling.snapshot import (
    Device,
    Node,
    ResourceBundle,
    Running,
    Snapshot,
    UserShare,
    Wait,
    Waiting,
)
from raytrain.types.runs import Demand, Priority, Slot
from raytrain.types.status import MachineType

NOW, HOUR, GIB = 100_000.0, 3600.0, 2**30


def node(gpus, name="n", **device):
    return Node(name, 8, tuple(Device(index, **device) for index in range(gpus)))


def waiting(name, gpu=1.0, workers=1, seconds=HOUR, user="alice", age=1, priority=Priority.NORMAL, **demand):
    return Waiting(name, user, Demand(workers, gpu=gpu, **demand), seconds, NOW - age, priority)


def running(name, device, share=1.0, left=HOUR, user="alice", age=HOUR, **more):
    return Running(name, user, (Slot("n", 0, device, share),), NOW - age, left, **more)


def decide(nodes, queue, busy=(), **users):
    return plan(Snapshot(nodes, queue, busy, users), NOW)


def started(decided):
    return {start.run: [slot.device for slot in start.slots] for start in decided.starts}


def preempted(decided):
    return {each.run for each in decided.preemptions}


def test_two_half_free_gpus_do_not_make_three_quarters():
    decided = decide([node(2)], [waiting("w", 0.75)], [running("a", 0, 0.5), running("b", 1, 0.5, left=60)])
    assert decided.waits == [Wait("w", 1, "next in line: waiting for 75% of a GPU", NOW + 60)]


def test_best_fit_keeps_a_whole_gpu_free():
    decided = decide([node(3)], [waiting("w", 0.25)], [running("a", 1, 0.25), running("b", 2, 0.75)])
    assert started(decided) == {"w": [2]}


def test_memory_that_other_programs_hold_counts():
    gpus = Node("n", 8, (Device(0, "A", 24 * GIB, 20 * GIB), Device(1, "A", 24 * GIB, 10 * GIB)))
    decided = decide([gpus], [waiting("fits", 0.5, gpu_bytes=12 * GIB), waiting("big", gpu_bytes=20 * GIB)])
    assert started(decided) == {"fits": [1]} and "other programs hold" in decided.waits[0].reason


def test_a_gpu_type_is_honoured():
    nodes = [node(1, "old", kind="Tesla T4"), node(1, "new", kind="NVIDIA A100-SXM4")]
    assert decide(nodes, [waiting("w", gpu_type="a100")]).starts[0].slots[0].node == "new"


def test_a_gang_starts_whole_and_on_one_node_where_it_can():
    assert [
        slot.node for slot in decide([node(1), node(2, "m")], [waiting("g", workers=2)]).starts[0].slots
    ] == ["m", "m"]
    assert not decide([node(2)], [waiting("g", workers=2)], [running("a", 0)]).starts


@pytest.mark.parametrize(("seconds", "backfills"), [(200, True), (400, False)])
def test_a_run_backfills_only_if_it_does_not_delay_the_reserved_gang(seconds, backfills):
    queue = [waiting("gang", workers=2, age=9), waiting("small", seconds=seconds)]
    decided = plan(Snapshot([node(2)], queue, [running("a", 0, left=300)], reserved=frozenset({"gang"})), NOW)
    assert ("small" in started(decided)) == backfills
    assert backfills or "reserved for run gang" in decided.waits[1].reason


def test_space_lent_by_a_distant_reservation_is_taken_back_in_time():
    gang = waiting("gang", workers=2, age=9)
    (loan,) = decide([node(2)], [gang, waiting("long", seconds=9 * HOUR)], [running("a", 0)]).starts
    assert loan.borrowed_from == "gang"
    assert preempted(decide([node(2)], [gang], [running("long", 1, age=1, borrowed_from="gang")])) == {"long"}


def test_the_order_is_priority_then_short_runs_then_fair_share():
    queue = [
        waiting("heavy user", user="heavy", age=9),
        waiting("light user", user="light"),
        waiting("short", user="heavy", seconds=60),
        waiting("low", user="light", seconds=60, priority=Priority.LOW),
        waiting("high", user="heavy", priority=Priority.HIGH),
    ]
    waits = decide([node(1)], queue, [running("a", 0, age=1)], heavy=UserShare(usage=HOUR)).waits
    assert [(wait.place, wait.run) for wait in waits] == list(
        enumerate(["high", "short", "light user", "heavy user", "low"], 1)
    )
    assert [wait.expected_start - NOW for wait in waits[:3]] == [HOUR, 2 * HOUR, 2 * HOUR + 60]


def test_weights_divide_free_gpus():
    queue = [waiting(f"{user}{n}", user=user) for user in "ab" for n in range(8)]
    assert sum(name[0] == "a" for name in started(decide([node(8)], queue, a=UserShare(weight=3)))) == 6


@pytest.mark.parametrize("limit", [{"max_gpus": 2}, {"max_running": 2}])
def test_a_users_limit_leaves_the_gpus_to_others(limit):
    queue = [*(waiting(f"a{n}", age=9) for n in range(3)), waiting("b", user="bob")]
    decided = decide([node(4)], queue, alice=UserShare(**limit))
    assert (
        started(decided).keys() == {"a0", "a1", "b"}
        and "limit" in decided.waits[0].reason
        and not decided.demand
    )


def test_preemption_takes_the_fewest_and_cheapest_runs():
    busy = [
        running("x", 0, 0.5),
        running("y", 0, 0.5),
        running("large", 1, parameters=10**9),
        running("cheap", 2),
    ]
    assert preempted(decide([node(3)], [waiting("w", priority=Priority.HIGH)], busy)) == {"cheap"}


@pytest.mark.parametrize("victim", [{"age": 5}, {"left": 5}, {"priority": Priority.HIGH}, {"stopping": True}])
def test_a_new_ending_equal_or_stopping_run_is_not_preempted(victim):
    assert not decide(
        [node(1)], [waiting("w", priority=Priority.HIGH)], [running("a", 0, **victim)]
    ).preemptions


def test_a_user_far_below_their_share_preempts_but_only_down_to_it():
    queue, busy = [waiting(f"b{n}", user="bob") for n in range(4)], [running(f"a{n}", n) for n in range(4)]
    assert len(preempted(decide([node(4)], queue, busy, alice=UserShare(usage=99 * HOUR)))) == 2
    assert not preempted(
        decide([node(4)], queue, busy, alice=UserShare(usage=9 * HOUR), bob=UserShare(usage=8 * HOUR))
    )


def test_a_run_that_has_waited_half_a_day_goes_first():
    queue = [
        waiting("high", priority=Priority.HIGH, user="bob"),
        waiting("old", priority=Priority.LOW, age=13 * HOUR),
    ]
    assert started(decide([node(1)], queue)).keys() == {"old"}


def test_a_drained_node_loses_its_runs_and_gets_none():
    decided = decide(
        [replace(node(2), drained=True)], [waiting("w")], [running("a", 0, age=1), running("b", 1, left=1)]
    )
    assert preempted(decided) == {"a", "b"} and not decided.starts


def test_the_autoscaler_is_asked_for_whole_gpus_and_only_while_runs_lack_room():
    assert (
        decide([node(1)], [waiting(f"w{n}", 0.5) for n in range(3)], [running("a", 0)]).demand
        == [ResourceBundle(0, 1)] * 3
    )
    assert decide([node(2)], [waiting("w")], [running("a", 0)]).demand == []


def test_the_request_is_cut_to_the_nodes_that_can_be_had():
    up = [MachineType(4, 0, None, None, 1), MachineType(8, 1, "NVIDIA L4", None, 1)]
    small, large = MachineType(8, 1, "L4", None, 1), MachineType(64, 8, "A100", None, 5)
    demand = [ResourceBundle(0, 1), ResourceBundle(0, 1, "H100"), *[ResourceBundle(0, 1)] * 100]
    assert nodes_for(demand, up, [large, small], max_new=3) == ([1], [small, large, large])
    assert nodes_for([ResourceBundle(0, 1, "a100")], up, [large, small], max_new=3) == ([], [large])


def test_a_run_that_lacks_only_cores_says_so_and_nobody_behind_it_starts_sooner():
    busy = [Running("a", "alice", (Slot("n", 8, 0, 1 / 16),), NOW - HOUR, 21)]
    queue = [waiting(f"w{n}", 1 / 16, cpus=8, seconds=100, age=9 - n) for n in range(3)]
    waits = decide([node(1)], queue, busy).waits
    assert [wait.reason for wait in waits] == [
        "next in line: waiting for 8 cores",
        *["waiting for 8 cores"] * 2,
    ]
    assert [wait.expected_start - NOW for wait in waits] == [21, 121, 221]


def test_a_run_that_fits_no_single_gpu_is_not_expected_now():
    busy = [running("a", 0, 0.5, left=60), running("b", 1, 0.5, left=90), running("c", 2, 0.5, left=90)]
    waits = decide([node(3)], [waiting(f"w{n}", 0.75) for n in range(2)], busy).waits
    assert min(wait.expected_start for wait in waits) == NOW + 60


@pytest.mark.parametrize("demand", [{"gpu": 0, "cpus": 1}, {"gpu": 0.25}])
def test_host_memory_is_shared_out_like_cores(demand):
    queue = [waiting(f"w{n}", memory_bytes=3 * GIB, age=9 - n, **demand) for n in range(3)]
    decided = decide([replace(node(1), memory_bytes=8 * GIB)], queue)
    assert decided.waits == [Wait("w2", 1, "next in line: waiting for 3.0 GiB of memory", NOW + HOUR)]
    crowded = decide([replace(node(1), memory_bytes=8 * GIB, foreign_bytes=6 * GIB)], queue)
    assert crowded.waits[0].reason == "needs 3.0 GiB of memory, which other programs hold"


def test_a_run_that_lacks_only_memory_brings_a_node():
    up, kind = MachineType(8, 0, None, None, 1, 4 * GIB), MachineType(8, 0, None, None, 1)
    assert nodes_for([ResourceBundle(1, 0, None, 3 * GIB)] * 2, [up], [kind], max_new=1) == ([0], [kind])


@pytest.mark.parametrize("demand", [{"gpu": 0, "cpus": 1}, {"gpu": 1}])
def test_a_run_gets_a_node_that_it_avoids_only_if_no_other_has_room(demand):
    queue = [replace(waiting("w", **demand), avoid=("n",))]
    assert decide([node(1), node(1, "m")], queue).starts[0].slots[0].node == "m"
    assert decide([node(1)], queue).starts[0].slots[0].node == "n"


def test_a_real_gpu_takes_no_more_runs_than_its_host_has_cores():
    queue = [waiting(f"run {n}", gpu=1 / 16, gpu_bytes=GIB, age=20 - n) for n in range(16)]
    decided = decide([node(1, memory_bytes=80 * GIB)], queue)
    assert len(decided.starts) == 8
    assert decided.waits[0].reason == "next in line: waiting for a core: every one feeds a GPU's run"


def test_a_commands_cards_are_on_one_node_and_on_its_host():
    nodes = [replace(node(count, name), host=name) for name, count in (("a", 1), ("b", 1), ("c", 2))]
    assert started(decide(nodes[:2], [waiting("w", cards=2)])) == {}
    assert [slot.node for slot in decide(nodes, [waiting("w", cards=2)]).starts[0].slots] == ["c", "c"]
    assert [slot.node for slot in decide(nodes, [waiting("w", host="b")]).starts[0].slots] == ["b"]
    assert not decide(nodes, [waiting("w", host="a"), waiting("v", host="a")]).demand


def test_what_is_not_preemptible_is_waited_for_and_borrows_nothing():
    urgent, held = waiting("w", priority=Priority.HIGH), running("lease", 0, is_preemptible=False)
    decided = decide([node(1)], [urgent], [held])
    assert not decided.preemptions and decided.waits[0].expected_start == NOW + HOUR
    assert not decide([replace(node(1), drained=True)], [], [held]).preemptions
    for seconds, starts in ((HOUR / 2, {"command": [1]}), (2 * HOUR, {})):
        command = replace(waiting("command", seconds=seconds, user="bob"), is_preemptible=False)
        gang = waiting("gang", workers=2, priority=Priority.HIGH)
        assert started(decide([node(2)], [gang, command], [held])) == starts


def test_a_start_behind_a_command_goes_by_its_measured_time_or_is_called_the_latest():
    queue = [waiting("first"), replace(waiting("command"), has_only_a_limit=True), waiting("last")]
    command = running("c", 0, left=24 * HOUR, is_preemptible=False)
    measured, unknown = (
        [(wait.expected_start - NOW, wait.is_limit) for wait in decide([node(1)], queue, [each]).waits]
        for each in (replace(command, measured_seconds_left=17), replace(command, has_only_a_limit=True))
    )
    assert measured == [(17, False), (17 + HOUR, False), (17 + 2 * HOUR, True)]
    assert unknown == [(24 * HOUR, True), (25 * HOUR, True), (26 * HOUR, True)]


def test_only_a_run_that_is_stopped_early_is_said_to_make_room():
    ending, yielding = running("r", 0, left=2), running("r", 0, stopping=True)
    reasons = [decide([node(1)], [waiting("w")], [each]).waits[0].reason for each in (ending, yielding)]
    assert reasons == [
        "about to start: another run is about to end",
        "about to start: another run is making room",
    ]
