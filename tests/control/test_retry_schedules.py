"""One mechanism decides how long each part of the service waits before it tries again."""

from raytrain.utils.backoff import RetrySchedule


def test_a_schedule_gives_each_delay_in_turn_and_then_gives_up():
    schedule = RetrySchedule(0, 5, 60)
    assert [schedule.next_delay(retries) for retries in range(5)] == [0, 5, 60, None, None]
    assert len(schedule) == 3
