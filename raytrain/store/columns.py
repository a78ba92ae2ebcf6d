"""Values that are stored as JSON, and SQL that several tables share."""

from typing import Any

import msgspec

from raytrain.lifecycle import UNFINISHED

UNFINISHED_STATES = f"({', '.join(repr(state.value) for state in UNFINISHED)})"


def to_json(value: Any) -> str:
    """NaN and infinity become null, so that the text is valid JSON for any reader."""
    return msgspec.json.encode(value).decode()


from_json = msgspec.json.decode
