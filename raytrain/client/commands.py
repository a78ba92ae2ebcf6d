"""Queueing any command."""

import os
import secrets
import shutil
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from raytrain.client.base import Base
from raytrain.errors import BadInput
from raytrain.home import Home
from raytrain.types.commands import CodeRecord, Keeper
from raytrain.types.runs import COMMAND, Priority, Run, RunDetail
from raytrain.utils.formatting import shortened, storable
from raytrain.utils.start_times import StartTime, start_time

if TYPE_CHECKING:
    from raytrain.handover import Handover

_SCRIPTS = (".py", ".sh", ".ipynb", ".jl", ".R")


@dataclass(frozen=True)
class CommandRequest:
    command: Sequence[str]
    gpus: float = 0
    cpus: int | None = None
    memory: int | str | None = None
    time: float | str | None = None
    name: str | None = None
    priority: Priority | str = Priority.NORMAL
    after: Sequence[str] = ()
    preemptible: bool = False
    anywhere: bool = False
    owner: str | None = None
    include: Sequence[str] = ()
    tags: Sequence[str] = ()
    project: str | None = None
    record_code: bool = True
    at: StartTime | None = None

    def check(self) -> None:
        """What can be refused before any service is asked."""
        if isinstance(self.command, str) or not self.command:
            raise BadInput("give a program and its arguments, as in: raytrain run -- python train.py")
        current_folder()
        start_time(self.at)
        if isinstance(self.include, str):
            raise BadInput("`include` is a list of paths")
        if isinstance(self.tags, str):
            raise BadInput("`tags` is a list")
        if self.include and not self.anywhere:
            raise BadInput("--include is for --anywhere: any other command runs in this folder itself")
        if self.anywhere:
            if any(storable(each) != each for each in self.command):
                raise BadInput("with --anywhere, its arguments must be UTF-8")
        elif sys.platform != "linux":
            raise BadInput("this machine is none of the cluster's: --anywhere sends a command there")
        elif not shutil.which(program := self.command[0]) and not (self.after and "/" in program):
            raise BadInput(_why_no_program(program))

    def spec(self) -> dict[str, Any]:
        command = [storable(each) for each in self.command]
        script = next((each for each in command if each.endswith(_SCRIPTS) and " " not in each), command[0])
        values = {
            name: getattr(self, name)
            for name in ("gpus", "cpus", "memory", "time", "priority", "preemptible")
        }
        name = shortened(Path(script).name, 100) or COMMAND if self.name is None else storable(self.name)
        if self.tags:
            values["tags"] = [storable(tag) for tag in self.tags]
        if self.project is not None:
            values["project"] = storable(self.project)
        return values | {"name": name, "command": command, "folder": storable(current_folder())}


def current_folder() -> str:
    try:
        return os.getcwd()  # noqa: PTH109
    except FileNotFoundError:
        raise BadInput("the current folder is gone") from None


def _why_no_program(program: str) -> str:
    if Path(program).is_file():
        advice = f"python {program}" if program.endswith(".py") else f"./{program.removeprefix('./')}"
        if "/" in program and not program.endswith(".py"):
            return f"{program} is not executable: chmod +x it, or name its interpreter first"
        return f"{program} is a file, but no program on the PATH: write `{advice}`"
    if " " in program:
        return f'no program is named "{program}". No shell splits it: leave out the quotes, or use `sh -c`'
    return f"{program}: no such program" + " on the PATH" * ("/" not in program)


class CommandMethods(Base):
    def run(
        self,
        command: Sequence[str],
        *,
        gpus: float = 0,
        cpus: int | None = None,
        memory: int | str | None = None,
        time: float | str | None = None,
        name: str | None = None,
        priority: Priority | str = Priority.NORMAL,
        after: Sequence[str] = (),
        preemptible: bool = False,
        anywhere: bool = False,
        owner: str | None = None,
        include: Sequence[str] = (),
        tags: Sequence[str] = (),
        project: str | None = None,
        record_code: bool = True,
        at: StartTime | None = None,
    ) -> RunDetail:
        """It starts in this account, folder and environment; with `anywhere`, as the service, in a copy.

        The copy leaves out what git ignores and what may hold secrets, but for the paths in `include`.
        Without `record_code`, the service gets neither its commit, its diff nor its source files.
        """
        from raytrain.handover import KeeperProcess, save_handovers

        request = CommandRequest(
            command,
            gpus,
            cpus,
            memory,
            time,
            name,
            priority,
            after,
            preemptible,
            anywhere,
            owner,
            include,
            tags,
            project,
            record_code,
            at,
        )
        request.check()
        if anywhere:
            snapshot, code = self._send_folder(request, request.command)
            return self._queue(request, COMMAND, None, code, snapshot=snapshot)
        with KeeperProcess.take() as new:
            run, handover = self.queue_for(new.keeper, request, COMMAND)
            new.send_handover(handover)
        with suppress(OSError):  # `retry` then says that it cannot
            save_handovers([handover])
        return run

    def _send_folder(
        self, request: CommandRequest, arguments: Sequence[str]
    ) -> tuple[str, CodeRecord | None]:
        """For `anywhere`. The copy cannot change, so its code is recorded now, and not by its keeper."""
        from raytrain.client.folders.code_record import record_code
        from raytrain.client.folders.snapshots import send_snapshot

        snapshot = send_snapshot(self._connection, Path.cwd(), request.include)
        return snapshot, record_code(arguments, Path.cwd()) if request.record_code else None

    def queue_for(self, keeper: Keeper, request: CommandRequest, kind: str) -> tuple[RunDetail, "Handover"]:
        run = self._queue(request, kind, keeper, None, host=socket.gethostname())
        return run, self._handover_for(run.id, request)

    def _handover_for(self, run_id: str, request: CommandRequest) -> "Handover":
        from raytrain.handover import Handover

        handover = Handover(
            run_id,
            list(request.command),
            current_folder(),
            dict(os.environ),
            records_code=request.record_code,
        )
        return self._addressed(handover)

    def _addressed(self, handover: "Handover") -> "Handover":
        handover = replace(handover, home_id=self._connection.home_id)
        if self._connection.is_own:
            return replace(handover, home=str(Home.default().root))
        return replace(
            handover, home="", url=self.url, token=self.token, allow_http=self._connection.may_send_secrets
        )

    def _queue(
        self, request: CommandRequest, kind: str, keeper: Keeper | None, code: CodeRecord | None, **place: str
    ) -> RunDetail:
        owner = request.owner or self.own_name()
        body: dict[str, Any] = {
            "spec": request.spec() | place,
            "kind": kind,
            "keeper": keeper,
            "after": request.after,
            "owner": owner,
        }
        if code:
            body["code"] = code
        if request.at is not None:
            body["at"] = start_time(request.at)
        return self._call(RunDetail, "POST", "/commands", body, {"Idempotency-Key": secrets.token_hex(16)})

    def retry(self, run: str) -> Run:
        """A command starts again with the environment that it was first given."""
        from raytrain.handover import KeeperProcess, saved_handover

        found = self.show(run)
        if found.kind != COMMAND or not (handover := saved_handover(found.id)):
            return self._call(Run, "POST", f"/runs/{found.id}/retry")
        with KeeperProcess() as new:
            retried = self._call(Run, "POST", f"/runs/{found.id}/retry", {"keeper": new.keeper})
            new.send_handover(self._addressed(handover))
        return retried

    def extend(self, run: str, time: float | str) -> Run:
        """Adds to the time of a command or a lease."""
        return self._call(Run, "POST", self._path(run, "extend"), {"time": time})
