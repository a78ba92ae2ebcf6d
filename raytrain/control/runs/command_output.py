"""The files that an `--anywhere` command wrote on its node. The scheduler copies them to the home."""

from pathlib import Path

from msgspec.structs import replace

from raytrain.errors import NotFound
from raytrain.home import Home
from raytrain.store import Store
from raytrain.types.commands import CommandOutput
from raytrain.types.lifecycle import WrongState
from raytrain.types.runs import COMMAND
from raytrain.utils import formatting as fmt


def tar_of(home: Home, output: CommandOutput) -> Path:
    return home.outputs(output.run) / f"attempt-{output.attempt}.tar"


def outputs_of(home: Home, store: Store, run_id: str) -> list[CommandOutput]:
    """Lists the outputs of ended attempts. One with neither `files` nor `trouble` is still being copied."""
    with store.snapshot():
        if store.runs.kind(run_id) != COMMAND or not store.runs.spec(run_id).get("snapshot"):
            raise WrongState(
                f"run {run_id} was not sent with --anywhere, so what it wrote is where it wrote it"
            )
        running = {attempt.id.number for attempt in store.attempts.open(run_id)}
        outputs = [each for each in store.command_outputs.of(run_id) if each.attempt not in running]
        if not outputs and (running or not store.runs.state(run_id).is_final):
            raise WrongState(f"run {run_id} has not ended: its files can be fetched once it has")
    if home.running_service():
        return outputs
    trouble = "the service is not running; `raytrain up` starts it"
    return [replace(each, trouble=trouble) if each.files is None else each for each in outputs]


def collected_output(store: Store, run_id: str, attempt: int | None) -> CommandOutput:
    """Returns the output of that attempt, or by default the newest that has files."""
    for output in reversed(store.command_outputs.of(run_id)):
        if output.files and attempt in (None, output.attempt):
            return output
    raise NotFound(f"the service holds no such output of run {run_id}")


def unfetched_output(store: Store, run_id: str) -> str | None:
    """Describes the output that nobody has fetched yet, which removing the run would lose."""
    outputs = [each for each in store.command_outputs.of(run_id) if not each.is_fetched]
    parts = []
    files = sum(each.files or 0 for each in outputs)
    if files:
        size = fmt.size(sum(each.bytes or 0 for each in outputs))
        parts.append(f"{fmt.plural(files, 'file')} ({size}) that it wrote")
    hosts = sorted({each.host for each in outputs if each.files is None})
    if hosts:
        parts.append(f"whatever it wrote on {', '.join(hosts)}")
    if not parts:
        return None
    return f"{' and '.join(parts)}, which nobody has fetched with `raytrain files {run_id} DIR`"
