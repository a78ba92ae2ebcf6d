"""Runs in a home with no service, as a worker would have left them."""

import shutil

from raytrain.artifacts.checkpoints import CheckpointFolder, seal
from raytrain.control.specs import spec_of
from raytrain.data.loading.plans import DataPlan
from raytrain.data.tokenizers.store import TokenizerStore, bytes_tokenizer
from raytrain.store.attempts import Report
from raytrain.store.tokens import Order
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Outcome, Slot


def start(home, store, run_id):
    TokenizerStore(home.tokenizers).add(tokenizer := bytes_tokenizer())
    order = Order(run_id, True, False, 0, 0, None)
    store.tokens.pin(order, store.runs.spec(run_id), DataPlan(tokenizer.id, 256, ()), {}, [])
    store.runs.transition(run_id, Trigger.READY, None)
    return store.attempts.start(run_id, "worker", [Slot("node", 1)], "here")


def save(home, store, attempt, step, best=None):
    store.attempts.report(
        attempt, Report(step, step, step, [{"step": step, "loss": 1 / step}], [(0, f"step {step}")])
    )
    folder, staged = CheckpointFolder(home.checkpoints(attempt.run)), home.staging(*attempt)
    staged.mkdir(parents=True)
    for name in ("model.safetensors", "optimizer.safetensors", "config.json", "generation_config.json"):
        (staged / name).write_text(f"{name} of {attempt.run} at {step}")
    seal(staged, step, best)
    folder.flush(staged)
    folder.commit(staged, step)
    for old in folder.beyond(2, spec_of(store, attempt.run).checkpoint.at):
        shutil.rmtree(folder.path(old))
    store.archiving.note_change(attempt.run)


def finish(home, store, run_id, steps=(10, 20)):
    attempt = start(home, store, run_id)
    for step in steps:
        save(home, store, attempt, step)
    store.attempts.close(attempt, Outcome.FINISHED, None, 0)
    store.runs.transition(run_id, Trigger.SUCCEED, None)
    return run_id
