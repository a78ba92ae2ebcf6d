"""Metric records in TensorBoard's event format."""

import math
import struct
from collections.abc import Sequence

from tensorboardX.proto.event_pb2 import Event, SessionLog
from tensorboardX.proto.summary_pb2 import Summary
from tensorboardX.record_writer import masked_crc32c

from raytrain.metrics import Record


def file_name(at: float, run_id: str, attempt: int) -> str:
    """TensorBoard reads a folder's files in the order of their names."""
    return f"events.out.tfevents.{int(at)}.{run_id}.{attempt:04d}"


def beginning(first_step: int, at: float) -> bytes:
    """A reader forgets what earlier files say from this step on, so each step stands once."""
    start = Event(wall_time=at, step=first_step, session_log=SessionLog(status=SessionLog.START))
    return _framed(Event(wall_time=at, file_version="brain.Event:2")) + _framed(start)


def events_of(records: Sequence[Record], at: float) -> bytes:
    def event(record: Record) -> Event:
        values = [
            Summary.Value(tag=name, simple_value=math.nan if value is None else value)
            for name, value in record.items()
            if name != "step"
        ]
        return Event(wall_time=at, step=int(record["step"] or 0), summary=Summary(value=values))

    return b"".join(_framed(event(record)) for record in records)


def _framed(event: Event) -> bytes:
    body = event.SerializeToString()
    return b"".join(
        part + struct.pack("<I", masked_crc32c(part)) for part in (struct.pack("<Q", len(body)), body)
    )
