"""Values that are stored as JSON, and SQL that several tables share."""

from typing import Any

import msgspec

from raytrain.types.lifecycle import UNFINISHED
from raytrain.types.runs import KEPT

UNFINISHED_STATES = f"({', '.join(repr(state.value) for state in UNFINISHED)})"

# From when a run counts as waiting.
DUE_AT = "max(queued_at, coalesce(start_at, 0))"

# How far a run goes before it next leaves its worker by itself: in steps, and in seconds. NULL is no limit.
STEPS_LEFT = """max(0, iif(
    request = 'stop', min(request_step, coalesce(rung, last_step, request_step)), coalesce(rung, last_step)
) - step)"""
SECONDS = "(SELECT total(coalesce(ended_at, seen_at) - started_at) FROM attempts WHERE run_id = runs.id)"
# A command has its whole time in each attempt.
TIME_LEFT = f"""iif(max_seconds IS NULL, NULL, max(0, max_seconds - (
    SELECT total(coalesce(ended_at, seen_at) - started_at) FROM attempts WHERE run_id = runs.id AND number > (
        SELECT coalesce(max(number), 0) FROM attempts WHERE run_id = runs.id AND outcome = 'stopped'
    ) AND (ended_at IS NULL OR kind NOT IN {KEPT})
)))"""


def to_json(value: Any) -> str:
    """NaN and infinity become null, so that the text is valid JSON for any reader."""
    return msgspec.json.encode(value).decode()


from_json = msgspec.json.decode
