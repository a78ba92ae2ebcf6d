"""What a command that was sent to a node wrote there. It is brought to the run's folder in the home."""

from raytrain.store import Store
from raytrain.utils import formatting as fmt


def unfetched_output(store: Store, run_id: str) -> str | None:
    """What would go with the run although nobody has fetched it, in words."""
    outputs = [each for each in store.command_outputs.of(run_id) if not each.is_fetched]
    parts = []
    if files := sum(each.files or 0 for each in outputs):
        size = fmt.size(sum(each.bytes or 0 for each in outputs))
        parts.append(f"{fmt.plural(files, 'file')} ({size}) that it wrote")
    if hosts := sorted({each.host for each in outputs if each.files is None}):
        parts.append(f"whatever it wrote on {', '.join(hosts)}")
    if not parts:
        return None
    return f"{' and '.join(parts)}, which nobody has fetched with `raytrain files {run_id} DIR`"
