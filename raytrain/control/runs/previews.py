"""A preview that the service makes. It has a process of its own, since a chat template is a program."""

import pickle
import subprocess
import sys
import threading

import msgspec

from raytrain.archive.fetching import Fetcher
from raytrain.control.accounts.quotas import access_policy_of
from raytrain.control.models.forks import Lineage
from raytrain.data.loading.plans import DataPlan
from raytrain.data.sources.listing import check_local_files
from raytrain.data.tokenizers.store import StoredTokenizer, TokenizerStore
from raytrain.errors import DataError, RaytrainError, ServiceUnreachable
from raytrain.home import Home
from raytrain.spec import Spec, parse_spec
from raytrain.store import Store
from raytrain.types.previews import Preview
from raytrain.types.users import Caller
from raytrain.utils.formatting import storable

READING_SECONDS, MAX_SECONDS, MAX_WAIT_SECONDS = 2.0, 45.0, 10.0
_turn = threading.Semaphore(2)


def preview_for(home: Home, store: Store, spec: Spec, count: int, caller: Caller) -> Preview:
    access = access_policy_of(home, store, None if caller.is_admin else caller.name)
    lineage = Lineage(home, store)
    spec = lineage.resolved(spec, caller)
    check_local_files(spec, access)
    inherited = _tokenizer_of(home, store, parent) if (parent := lineage.parent_of(spec)) else None
    question = pickle.dumps((spec.to_json(), count, READING_SECONDS, access, inherited))
    if not _turn.acquire(timeout=MAX_WAIT_SECONDS):
        raise ServiceUnreachable("the service is busy with other previews; try again in a moment")
    try:
        command = [sys.executable, "-m", __name__]
        done = subprocess.run(command, input=question, capture_output=True, timeout=MAX_SECONDS, check=False)
    except subprocess.TimeoutExpired:
        raise DataError(
            f"no preview in {MAX_SECONDS:g} seconds; `raytrain preview` has no such limit"
        ) from None
    finally:
        _turn.release()
    if done.returncode:
        raise RaytrainError(f"the preview failed: {done.stderr.decode(errors='replace').strip()[-300:]}")
    answer = msgspec.json.decode(done.stdout.splitlines()[-1], type=Preview | str)
    if isinstance(answer, str):
        raise DataError(answer)
    return answer


def _tokenizer_of(home: Home, store: Store, run_id: str) -> StoredTokenizer | None:
    Fetcher(home, store).under(run_id, home.tokenizers)
    tokenizer = DataPlan.from_json(store.runs.data_plan(run_id)).tokenizer
    return TokenizerStore(home.tokenizers).get(tokenizer) if tokenizer else None


def _answer() -> None:
    from raytrain.data.preview import preview

    values, *rest = pickle.load(sys.stdin.buffer)
    try:
        answer: Preview | str = preview(parse_spec(values), *rest)
    except RaytrainError as error:
        answer = storable(str(error))
    sys.stdout.buffer.write(b"\n" + msgspec.json.encode(answer))


if __name__ == "__main__":
    _answer()
