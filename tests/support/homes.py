"""Runs in a home with no service, as a worker would have left them."""

import io
import os
import tarfile
from pathlib import Path

from raytrain.artifacts.checkpoints import seal
from raytrain.control.models import checkpointing
from raytrain.control.models.scores import keep_own_result
from raytrain.control.runs.preparation import Preparation
from raytrain.data.base_models import kept_as
from raytrain.data.loading.plans import DataPlan
from raytrain.data.tokenizers.store import TokenizerStore, bytes_tokenizer
from raytrain.evaluation.answers import measure_answers
from raytrain.evaluation.prompts import Requests, Written
from raytrain.evaluation.tasks import Check, Item, LoadedTask, Prompt, Rules, Writing
from raytrain.store.attempts import Report
from raytrain.store.tokens import PrepareRequest
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome, Slot
from raytrain.types.scores import PinnedTask, Scoring
from tests.support.local_cache import cache_of
from tests.support.service import eventually


def start(home, store, run_id):
    tokenizer = bytes_tokenizer()
    if not store.runs.data_plan(run_id):
        TokenizerStore(home.tokenizers).add(tokenizer)
    order = PrepareRequest(run_id, True, False, 0, 0, None)
    spec = store.runs.spec(run_id)
    plan = DataPlan(tokenizer.id, 256, (), base_model=kept_as(spec["model"].get("from")))
    store.tokens.pin(order, spec, plan, {}, [])
    store.runs.transition(run_id, Trigger.READY, None)
    return store.attempts.start(run_id, "worker", [Slot("node", 1)], "here")


def save(home, store, attempt, step, best=None, weights=None):
    store.attempts.report(
        attempt, Report(step, step, step, [{"step": step, "loss": 1 / step}], [(0, f"step {step}")])
    )
    staged = checkpointing.staged(home, attempt, step)
    staged.mkdir(parents=True)
    for name in ("model.safetensors", "optimizer.safetensors", "config.json", "generation_config.json"):
        (staged / name).write_text(f"{name} of {attempt.run} at {step}")
    if weights:
        (staged / "model.safetensors").write_text(weights)
    seal(staged, step, best)
    checkpointing.commit(home, store, attempt, step)


def finish(home, store, run_id, steps=(10, 20)):
    attempt = start(home, store, run_id)
    for step in steps:
        save(home, store, attempt, step)
    store.attempts.close(attempt, Outcome.FINISHED, None, 0)
    store.runs.transition(run_id, Trigger.SUCCEED, None)
    return run_id


def finish_with_its_data(home, store, run_id):
    """Its files are pinned as the service pins them, so a later change to one is found."""
    preparation = Preparation(home, store, cache_of(home, store))
    eventually(lambda: preparation.advance() or store.runs.state(run_id) == "queued", 30, 0.01)
    attempt = store.attempts.start(run_id, "worker", [Slot("node", 1)], "here")
    save(home, store, attempt, 20)
    store.attempts.close(attempt, Outcome.FINISHED, None, 0)
    store.runs.transition(run_id, Trigger.SUCCEED, None)
    return run_id


def pause(home, store, run_id, steps=(10,)):
    attempt = start(home, store, run_id)
    for step in steps:
        save(home, store, attempt, step)
    store.runs.transition(run_id, Trigger.PAUSE, "paused on request")
    store.attempts.close(attempt, Outcome.YIELDED, None, 0)
    store.runs.transition(run_id, Trigger.REQUEUE, None)
    return run_id


def flip_a_byte(path):
    """In place and with the same size and time, as a failing disk does it. Hard links share the damage."""
    status = path.stat()
    with path.open("r+b") as file:
        file.seek(status.st_size // 2)
        byte = file.read(1)[0]
        file.seek(status.st_size // 2)
        file.write(bytes([(byte + 1) % 256]))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


HARMS = (flip_a_byte, cut_short, Path.unlink)


def model_of(api, run, **query):
    answer = api.get(f"/runs/{run}/model", params=query)
    assert answer.status_code == 200, answer.text
    with tarfile.open(fileobj=io.BytesIO(answer.content)) as archive:
        return {member.name: archive.extractfile(member).read() for member in archive}


def write_answers(store, run_id, texts, step=20, name="sums"):
    """As if the run had scored itself. Item n asks for n + n, and the model has written the texts."""
    prompts = [Prompt(f"{n} + {n}?", [str(n + n)], None) for n in range(1, len(texts) + 1)]
    rules = Rules({"exact_match": Check([], by_number=True)}, [], [], None)
    task = LoadedTask("written", [Item([]) for _ in prompts], 48, writing=Writing(prompts, [rules], None))
    pinned = PinnedTask(name, name, f"digest-of-{name}", 0)
    written = [Written(text, is_cut_off=False, is_finite=True) for text in texts]
    measured = measure_answers(task, pinned, Requests([], 0, as_chat=True), written)
    store.scores.set_scoring(run_id, Scoring([pinned]))
    keep_own_result(store, run_id, step, pinned, measured)
