"""Runs that grow into idle GPUs and give them back, scenario by scenario."""

from dataclasses import replace

import pytest

from raytrain.scheduling.snapshot import Device, Elastic, Node, Running, UserShare
from raytrain.scheduling.speedups import useful_sizes
from raytrain.types.runs import Demand, Place, Priority, Slot
from tests.scheduling.test_plan import GIB, HOUR, NOW, decide, node, preempted, running, started, waiting

HERE = Place("GPU", ("n",))
LINEAR = {size: 1 / size for size in range(1, 9)}


def slots(devices, on="n"):
    return tuple(Slot(on, 0, device, 1.0) for device in devices)


def elastic(name, devices, seconds=LINEAR, left=10 * HOUR, user="alice", most=8, batch=840, **more):
    """It owns the first of the devices. `seconds` are those of its step at each size that was measured."""
    state = {
        "demand": Demand(gpu=1),
        "sizes": useful_sizes(1, most, batch),
        "batch_size": batch,
        "sized_at": NOW - HOUR,
        "is_measured": True,
        "borrowed": slots(devices[1:]),
        "step_seconds": {HERE: seconds},
    }
    return Running(name, user, slots(devices[:1]), NOW - HOUR, left, elastic=Elastic(**state | more))


def resized(decided):
    return {resize.run: [slot.device for slot in resize.slots] for resize in decided.resizes}


@pytest.mark.parametrize(
    ("least", "most", "batch", "sizes"),
    [(1, 99, 16, (1, 2, 3, 4, 6, 8, 16)), (2, 8, 5, (2, 3, 5)), (5, 7, 16, (5, 6)), (1, 8, 1, (1,))],
)
def test_the_batch_bounds_the_workers_and_leaves_out_sizes_that_gain_nothing(least, most, batch, sizes):
    assert useful_sizes(least, most, batch) == sizes


def test_a_run_at_most_doubles_into_sizes_that_nobody_has_measured():
    assert resized(decide([node(8)], [], [elastic("a", [0], {1: 1.0})])) == {"a": [0, 1]}
    assert resized(decide([node(8)], [], [elastic("a", [0, 1], {1: 1.0, 2: 0.55})])) == {"a": [0, 1, 2, 3]}
    assert resized(decide([node(8)], [], [elastic("a", [0])])) == {"a": list(range(8))}


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"seconds": {1: 0.002}}, "more would gain too little"),
        ({"seconds": {1: 1.0, 2: 1.1}}, "more would gain too little"),
        ({"left": 60}, "it ends too soon to repay more"),
        ({"is_measured": False}, "its speed is being measured"),
        ({"sized_at": NOW - 10}, "it has only just got them"),
        ({"sized_at": NOW - 100, "has_shrunk": True}, "it has only just got them"),
        ({"failed_sizes": {HERE: 2}}, "a gang of 2 failed here"),
        ({"batch": 1}, "its range and its batch allow no more"),
    ],
)
def test_a_run_that_stays_on_one_says_why(changes, reason):
    decided = decide([node(4)], [], [elastic("a", [0], **changes)])
    assert not decided.resizes
    assert decided.size_reasons == {"a": reason}


def test_a_large_checkpoint_takes_longer_to_repay():
    run = elastic("a", [0], left=600)
    assert decide([node(2)], [], [run]).resizes
    assert not decide([node(2)], [], [replace(run, parameters=3 * 10**9)]).resizes


def test_an_idle_gpu_goes_to_the_run_that_gains_most_or_has_a_higher_priority():
    poor, good = elastic("poor", [0], {1: 1.0, 2: 0.7}), elastic("good", [1], {1: 4.0, 2: 2.1})
    assert resized(decide([node(3)], [], [poor, good])) == {"good": [1, 2]}
    assert resized(decide([node(3)], [], [replace(poor, priority=Priority.HIGH), good])) == {"poor": [0, 2]}


def test_a_borrowed_gpu_moves_only_for_a_clearly_larger_gain():
    good = elastic("good", [2], {1: 1.0, 2: 0.52})
    assert resized(decide([node(3)], [], [elastic("poor", [0, 1], {1: 1.0, 2: 0.8}), good])) == {"poor": [0]}
    assert not decide([node(3)], [], [elastic("fair", [0, 1], {1: 1.0, 2: 0.56}), good]).resizes


def test_a_run_with_far_less_work_left_gets_a_long_ones_gpus_and_keeps_them():
    long = elastic("long", [0, 1, 2], left=10 * HOUR)
    assert "long" in resized(decide([node(4)], [], [long, elastic("short", [3], left=2 * HOUR)]))
    assert not decide([node(4)], [], [long, elastic("alike", [3], left=20 * HOUR)]).resizes
    afterwards = [elastic("long", [0], left=30 * HOUR), elastic("short", [3, 1, 2], left=HOUR)]
    assert not decide([node(4)], [], afterwards).resizes


def test_a_run_that_is_slower_goes_back_to_its_last_good_size_and_stays():
    seconds = {1: 1.0, 2: 0.55, 4: 0.6}
    (resize,) = decide([node(8)], [], [elastic("a", [0, 1, 2, 3], seconds)]).resizes
    assert (len(resize.slots), resize.reason) == (2, "it is no faster on 4 workers")
    assert not decide([node(8)], [], [elastic("a", [0, 1], seconds)]).resizes


def test_after_a_failure_no_size_near_it_is_tried():
    run = elastic("a", [0], {1: 1.0, 2: 0.5}, failed_sizes={HERE: 4})
    assert resized(decide([node(8)], [], [run])) == {"a": [0, 1]}


def test_a_gang_crosses_to_another_machine_only_where_that_was_measured_to_pay():
    nodes = [node(2), node(2, "m")]
    both = Place("GPU", ("m", "n"))
    assert not decide(nodes, [], [elastic("a", [0, 1])]).resizes
    assert not decide(nodes, [], [elastic("a", [0, 1], step_seconds={HERE: LINEAR, both: {4: 0.6}})]).resizes
    (resize,) = decide(nodes, [], [elastic("a", [0, 1], step_seconds={HERE: LINEAR, both: {4: 0.3}})]).resizes
    assert [slot.node for slot in resize.slots] == ["n", "n", "m", "m"]


def test_only_whole_idle_cards_of_its_own_kind_are_borrowed():
    cards = [Device(index, memory_bytes=80 * GIB) for index in range(6)]
    cards[1] = replace(cards[1], kind="T4")
    cards[2] = replace(cards[2], foreign_bytes=9 * GIB)
    cards[3] = replace(cards[3], drained=True)
    decided = decide([Node("n", 8, tuple(cards))], [], [elastic("a", [0]), running("packed", 4, 1 / 16)])
    assert resized(decided) == {"a": [0, 5]}


def test_the_host_must_hold_the_old_ranks_and_the_new_ones_at_once():
    run = elastic("a", [0], demand=Demand(gpu=1, memory_bytes=2 * GIB))
    run = replace(run, slots=(Slot("n", 0, 0, 1.0, memory_bytes=2 * GIB),))
    assert resized(decide([replace(node(4), memory_bytes=7 * GIB)], [], [run])) == {"a": [0, 1]}
    assert not decide([replace(node(4), memory_bytes=5 * GIB)], [], [run]).resizes


@pytest.mark.parametrize("priority", [Priority.LOW, Priority.HIGH])
def test_any_newcomer_gets_a_borrowed_gpu_and_nobody_is_preempted(priority):
    busy = [elastic("a", [0, 1, 2], sized_at=NOW), running("b", 3, priority=Priority.LOW)]
    decided = decide([node(4)], [waiting("w", 0.25, priority=priority)], busy)
    assert resized(decided) == {"a": [0, 1]}
    assert not decided.preemptions
    assert not decided.demand
    assert decided.waits[0].reason == "about to start: another run is giving back what it borrowed"
    assert decided.waits[0].expected_start == NOW


def test_the_run_that_loses_least_gives_way_and_takes_a_size_that_suits_its_batch():
    busy = [elastic("good", [0, 1]), elastic("poor", [2, 3], {1: 1.0, 2: 0.6})]
    assert resized(decide([node(4)], [waiting("w")], busy)) == {"poor": [2]}
    assert resized(decide([node(8)], [waiting("w")], [elastic("a", range(8), batch=16)])) == {
        "a": list(range(6))
    }


def test_a_shrink_that_is_under_way_is_not_made_larger_for_the_same_newcomer():
    shrinking = elastic("a", [0, 1, 2, 3], next_borrowed=slots([1, 2]))
    assert not decide([node(4)], [waiting("w")], [shrinking]).resizes
    assert resized(decide([node(4)], [waiting("w"), waiting("v")], [shrinking])) == {"a": [0, 1]}


def test_a_newcomer_calls_a_growth_off():
    growing = elastic("a", [0], next_borrowed=slots([1]))
    assert not decide([node(2)], [], [growing]).resizes
    assert resized(decide([node(2)], [waiting("w")], [growing])) == {"a": [0]}


def test_loans_end_before_a_run_is_preempted_and_only_then():
    busy = [elastic("a", [0, 1]), running("b", 2, priority=Priority.LOW)]
    decided = decide([node(3)], [waiting("w", workers=2, priority=Priority.HIGH)], busy)
    assert (resized(decided), preempted(decided)) == ({"a": [0]}, {"b"})


def test_a_loan_neither_delays_a_reservation_nor_takes_its_idle_gpus():
    gang = waiting("gang", workers=3, user="bob")
    lease = running("lease", 3, left=HOUR, is_preemptible=False)
    lent, unlent = (decide([node(4)], [gang], [elastic("a", devices), lease]) for devices in ([0, 1, 2], [0]))
    assert lent.waits[0].expected_start == unlent.waits[0].expected_start == NOW + HOUR
    assert not unlent.resizes
    about_to_end = replace(lease, seconds_left=5)
    assert resized(decide([node(4)], [gang], [elastic("a", [0, 1, 2]), about_to_end])) == {"a": [0]}


def test_the_autoscaler_is_not_asked_for_what_is_borrowed():
    lent, unlent = (
        decide([node(4)], [waiting("w", workers=8)], [elastic("a", each)]) for each in ([0, 1], [0])
    )
    assert lent.demand == unlent.demand
    assert len(lent.demand) == 9


def test_a_users_limit_bounds_their_loans_and_their_next_run_comes_first():
    limit = UserShare(max_gpus=3)
    assert resized(decide([node(8)], [], [elastic("a", [0])], alice=limit)) == {"a": [0, 1, 2]}
    assert resized(decide([node(8)], [], [elastic("a", range(5))], alice=limit)) == {"a": [0, 1, 2]}
    decided = decide([node(8)], [waiting("w")], [elastic("a", [0, 1, 2])], alice=limit)
    assert (resized(decided), started(decided)) == ({"a": [0, 1]}, {})
    assert started(decide([node(8)], [waiting("w")], [elastic("a", [0, 1])], alice=limit)) == {"w": [2]}


def test_a_drained_gpu_is_given_back_without_a_preemption():
    cards = (Device(0), Device(1, drained=True), Device(2))
    decided = decide([Node("n", 8, cards)], [], [elastic("a", [0, 1, 2])])
    assert (resized(decided), preempted(decided)) == ({"a": [0, 2]}, set())
