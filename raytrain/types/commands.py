"""What a command's keeper and the service say to each other."""

import zlib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta, Struct

from raytrain.errors import Damage

Whole = Annotated[int, Meta(ge=0, le=2**53)]
Seconds = Annotated[float, Meta(ge=0, le=1e12)]
Short = Annotated[str, Meta(max_length=1000)]
Numbers = Annotated[dict[Short, float | None], Meta(max_length=100)]
Process = tuple[Annotated[int, Meta(ge=1, lt=2**31)], Whole]  # its id and its start, since ids are reused
EndedBy = Literal["service", "time", "idleness", "signal"]
MAX_PROCESSES = 1000
MAX_RECORDS = 1000
MAX_LIBRARIES = 2000
MAX_CODE_NOTES = 20
MAX_PACKED_BYTES = 2**20  # A request may have twice as many, and holds these in Base64.
MAX_UNPACKED_BYTES = 2**25


class Keeper(Struct, frozen=True):
    """The process that starts one run's command, in the account and on the machine where that is to run."""

    id: Short
    space: Short  # in which its process ids hold
    process: Process


class Use(Struct, frozen=True):
    processes: Annotated[list[Process], Meta(max_length=MAX_PROCESSES)] = []
    host_bytes: Whole = 0
    gpu_bytes: list[Whole] = []  # on each of its devices


class Exit(Struct, frozen=True):
    """Every process of the command is gone."""

    at: Seconds
    code: Annotated[int, Meta(ge=0, le=255)] | None  # None if it never started, or nobody saw it end
    ended_by: EndedBy | None = None  # None: by itself
    cause: Short | None = None


class CodeFiles(Struct, frozen=True):
    """Both go by a file's path in the project."""

    files: dict[str, bytes]
    diffs: dict[str, bytes]  # its uncommitted changes, as git prints them

    def pack(self) -> bytes:
        return zlib.compress(msgspec.msgpack.encode(self))

    @classmethod
    def unpack(cls, packed: bytes | None) -> "CodeFiles":
        if not packed:
            return cls({}, {})
        try:
            return msgspec.msgpack.decode(
                zlib.decompressobj().decompress(packed, MAX_UNPACKED_BYTES), type=cls
            )
        except (zlib.error, msgspec.DecodeError, UnicodeError) as error:
            raise Damage(f"the code that was recorded cannot be read: {error}") from None


class CodeRecord(Struct, frozen=True):
    """The code that a command started with. It is its submitter's word."""

    commit: Annotated[str, Meta(pattern="^[0-9a-f]{40,64}$")] | None = None
    is_dirty: bool | None = None
    script_hash: Short | None = None  # of the scripts that it names, and of the modules that those import
    notes: Annotated[list[Short], Meta(max_length=MAX_CODE_NOTES)] = []  # on what was left out
    packed: Annotated[bytes, Meta(max_length=MAX_PACKED_BYTES)] = b""  # its `CodeFiles`


class StatusReport(Struct, frozen=True):
    keeper: Keeper
    attempt: Whole = 0  # 0 while it waits for one
    number: Whole = 0  # news that is sent twice is stored once
    lines: list[tuple[Seconds, str]] = []
    records: Annotated[list[Numbers], Meta(max_length=MAX_RECORDS)] = []
    step: Whole | None = None
    total_steps: Whole | None = None
    step_seconds: Seconds | None = None
    readings: Numbers = {}
    use: Use = Use()
    warning: Short | None = None
    exit: Exit | None = None
    # Each of these comes once in an attempt, in a report that has no output.
    code: CodeRecord | None = None
    libraries: Annotated[dict[Short, Short], Meta(max_length=MAX_LIBRARIES)] | None = None


class Grant(Struct, frozen=True):
    attempt: int
    devices: list[str]  # as CUDA_VISIBLE_DEVICES names them
    gpu_bytes: list[int]  # on each; 0 on a logical GPU
    cpus: int
    memory_bytes: int
    seconds: float
    grace_seconds: float
    idle_seconds: float  # 0: it may idle


class KeeperOrders(Struct, frozen=True):
    grant: Grant | None = None
    must_end: bool = False
    is_over: bool = False  # the service has no more use for this keeper


class WaitingKeepers(Struct, frozen=True):
    keepers: list[tuple[Short, Short]]  # each one's run, and its own id


class Turns(Struct, frozen=True):
    """The ids of those waiting keepers that need not wait any longer."""

    due: list[str] = []  # each has a grant
    over: list[str] = []
    unknown: list[str] = []  # The caller has no such run.


class Holding(Struct, frozen=True):
    """What the store keeps of an attempt that a keeper has."""

    keeper: Keeper | None  # None until one that the service started on a node has answered
    host: str
    devices: list[str]
    use: Use = Use()
    space: str | None = None  # of its node, which a new host name does not change


class CommandOutput(Struct, frozen=True):
    """What one start of a command that was sent to a node wrote into its copy of the folder."""

    run: str
    attempt: int
    host: str
    space: str | None  # of its node, which a new host name does not change
    folder: str | None  # on the node. Release 0.2.0 did not record it
    is_on_node: bool
    files: int | None  # None until they have been brought to the service
    bytes: int | None
    is_fetched: bool
    trouble: str | None  # why they have not been brought
