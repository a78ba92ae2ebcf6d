"""Previews of a spec's data. Each runs in a subprocess, since a chat template is a program and may hang."""

import pickle
import subprocess
import sys
import threading

import msgspec

from raytrain.archive.fetching import Fetcher
from raytrain.control.accounts.quotas import access_policy_for
from raytrain.control.models.lineage import Lineage
from raytrain.control.runs.own_code import snapshot_code, transform_code
from raytrain.data.loading.plans import DataPlan
from raytrain.data.preview import preview, run_with_its_tokenizer
from raytrain.data.sources.listing import check_local_files
from raytrain.data.tokenizers.store import StoredTokenizer, TokenizerStore
from raytrain.errors import DataError, RaytrainError, ServiceUnreachable
from raytrain.home import Home
from raytrain.spec import Spec, parse_spec
from raytrain.spec.sections.references import RunReference
from raytrain.store import Store
from raytrain.types.previews import Preview
from raytrain.types.users import Caller
from raytrain.utils.formatting import storable

READING_SECONDS = 2.0
MAX_SECONDS = 45.0
MAX_WAIT_SECONDS = 10.0  # for a free slot
_slots = threading.Semaphore(2)


def preview_for(home: Home, store: Store, spec: Spec, count: int, caller: Caller) -> Preview:
    access = access_policy_for(home, store, caller)
    lineage = Lineage(home, store)
    if spec.data.transform:
        snapshot_code(home, store, spec, caller, access)
    code = transform_code(home, store, spec)
    spec = lineage.resolved(spec, caller)
    check_local_files(spec, access)
    spec = lineage.expected(spec)
    parent = run_with_its_tokenizer(spec)
    parent_tokenizer = _tokenizer_of(home, store, RunReference.parse(parent).name) if parent else None
    request = pickle.dumps((spec.to_json(), count, READING_SECONDS, access, parent_tokenizer, code))
    output = _run_subprocess(request)
    answer = msgspec.json.decode(output.splitlines()[-1], type=Preview | str)
    if isinstance(answer, str):
        raise DataError(answer)
    return answer


def _run_subprocess(request: bytes) -> bytes:
    if not _slots.acquire(timeout=MAX_WAIT_SECONDS):
        raise ServiceUnreachable("the service is busy with other previews; try again in a moment")
    try:
        command = [sys.executable, "-m", __name__]
        result = subprocess.run(command, input=request, capture_output=True, timeout=MAX_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise DataError(
            f"no preview in {MAX_SECONDS:g} seconds; `raytrain preview` has no such limit"
        ) from None
    finally:
        _slots.release()
    if result.returncode:
        raise RaytrainError(f"the preview failed: {result.stderr.decode(errors='replace').strip()[-300:]}")
    return result.stdout


def _tokenizer_of(home: Home, store: Store, run_id: str) -> StoredTokenizer | None:
    if not store.runs.data_plan(run_id):
        raise DataError(f"its tokenizer comes from run {run_id}, which has none yet")
    Fetcher(home, store).under(run_id, home.tokenizers)
    tokenizer = DataPlan.from_json(store.runs.data_plan(run_id)).tokenizer
    return TokenizerStore(home.tokenizers).get(tokenizer) if tokenizer else None


def _main() -> None:
    """The subprocess. Its last line of output is the preview, or an error message, as JSON."""
    from raytrain.evaluation.reading import item_texts

    values, *arguments = pickle.load(sys.stdin.buffer)
    try:
        answer: Preview | str = preview(parse_spec(values), item_texts, *arguments)
    except RaytrainError as error:
        answer = storable(str(error))
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(answer))


if __name__ == "__main__":
    _main()
