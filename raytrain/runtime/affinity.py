"""Which runs belong in the same worker: after one another for its compiled code, or side by side."""

import json
from collections.abc import Sequence
from typing import Any

from raytrain.runs import Slot


def shape_key(spec: dict[str, Any], slots: Sequence[Slot]) -> str:
    """It leaves out each `auto`, so that a run has the same key before and after they are settled."""
    train = [spec["train"][key] for key in ("seq_len", "batch_size", "deterministic")]
    return json.dumps([spec["model"], train, slots[0].cpus, len(slots)], sort_keys=True)


def may_share_a_process(spec: dict[str, Any], slots: Sequence[Slot], attempt_number: int) -> bool:
    """Only a first attempt, so a run that brings a process down is alone from then on.

    A device has one random generator, and graphs that replay side by side would race for it. A
    process has one profiler.
    """
    model = spec["model"]
    settings = [*model.items(), *model["config"].items(), *model.get("lora", {}).items()]
    needs_its_own = (
        "code" in spec
        or "profile" in spec["logging"]
        or any("drop" in name and value for name, value in settings)
    )
    return attempt_number == 1 and len(slots) == 1 and 0 < slots[0].share < 1 and not needs_its_own
