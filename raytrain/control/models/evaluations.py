"""Evaluations: their demand, pinning what they score, and keeping their results."""

import math
import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from pathlib import Path

from raytrain.archive.checking import check
from raytrain.artifacts.checkpoints import CheckpointFolder, NoCheckpoint
from raytrain.control.accounts.quotas import Quotas, access_policy_of
from raytrain.control.fitting.gpus import ASSUMED_GPU_BYTES, USABLE_GPU_MEMORY
from raytrain.control.fitting.resources import MAX_AUTO_CORES, admitted_machines
from raytrain.control.models import folders
from raytrain.control.models.weights import Weights
from raytrain.data.base_models import RUN_PREFIX
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.errors import BadInput, Damage
from raytrain.evaluation.files import read_task
from raytrain.evaluation.harness import harness_task
from raytrain.evaluation.tasks import keep_task
from raytrain.home import Home
from raytrain.spec import cost
from raytrain.spec.loading import parse_evaluation
from raytrain.spec.sections.evaluation import MAX_MODELS, Evaluation, Scored
from raytrain.spec.sections.sources import BYTES_PER_TOKEN
from raytrain.store import Store
from raytrain.store.runs import JobSize
from raytrain.store.tokens import PrepareRequest
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import EVALUATION, Demand
from raytrain.types.scores import Measured, PinnedModel, PinnedTask, Score, Scores, Scoring
from raytrain.types.status import MachineType
from raytrain.utils import formatting as fmt
from raytrain.utils.checksums import CHECKSUMS, verify_folder, write_checksums
from raytrain.utils.scratch import scratch_folder

WORKING_BYTES = {"cpu": 2**28, "gpu": cost.GIB}  # for a batch's activations and logits
BYTES_A_CHARACTER = 30  # of a task, once it is tokenized
Doing = Callable[[str], None]


def size_of(spec: Evaluation, scoring: Scoring, machines: Sequence[MachineType]) -> JobSize:
    """One step is one model on one task. Before they are pinned, it has the least demand."""
    parameters = max((model.parameters for model in scoring.models), default=0)
    chars, steps = sum(task.chars for task in scoring.tasks), len(scoring.models) * len(scoring.tasks)
    on_the_host = cost.WORKER_BYTES + 4 * parameters + BYTES_A_CHARACTER * chars
    cards = [each.gpu_bytes or ASSUMED_GPU_BYTES for each in machines if each.gpus and not spec.cpu]
    if cards:
        needed = cost.CUDA_CONTEXT_BYTES + WORKING_BYTES["gpu"] + 5 * parameters
        if not (fitting := [card for card in cards if needed <= card * USABLE_GPU_MEMORY]):
            raise BadInput(f"it needs {fmt.gibibytes(needed)} of a GPU, and none has that: --cpu takes cores")
        share = math.ceil(needed / min(fitting) / cost.MIN_GPU_SHARE) * cost.MIN_GPU_SHARE
        demand = Demand(gpu=share, gpu_bytes=needed, memory_bytes=on_the_host + cost.CUDA_HOST_BYTES)
    else:
        cores = min(MAX_AUTO_CORES, max((each.cpus for each in machines), default=0))
        if not cores:
            raise BadInput("the cluster has no cores for it")
        demand = Demand(cpus=cores, memory_bytes=on_the_host + parameters + WORKING_BYTES["cpu"])
    if demand.memory_bytes > (room := max(each.memory_bytes or math.inf for each in machines)):
        has = f"the cluster can give a worker {fmt.gibibytes(room)} at most"
        raise BadInput(f"it needs about {fmt.gibibytes(demand.memory_bytes)} of memory, but {has}")
    flops = 2 * parameters * chars / BYTES_PER_TOKEN / max(1, len(scoring.tasks))
    steps = steps or len(spec.models) * len(spec.tasks)
    return JobSize(spec.to_json(), parameters, steps, 0, flops, demand, last_step=steps)


def pin_tasks(home: Home, settings: Scored, access: AccessPolicy | None, doing: Doing) -> list[PinnedTask]:
    pinned: dict[str, PinnedTask] = {}
    for source in settings.tasks:
        doing(f"reading the task {source.name}")
        task = (
            harness_task(source.lm_eval, settings) if source.lm_eval else read_task(source, settings, access)
        )
        if (digest := keep_task(home.tasks, task)) in pinned:
            raise BadInput(f"the tasks {pinned[digest].name} and {source.name} have the same items")
        pinned[digest] = PinnedTask(
            source.name, settings.label_of(source), digest, sum(e.chars for e in task.items)
        )
    return list(pinned.values())


def prepare(home: Home, store: Store, order: PrepareRequest, doing: Doing) -> None:
    """One that is resumed keeps what it pinned. One that needs no worker ends here."""
    spec, root = parse_evaluation(store.runs.spec(order.id)), home.scored_models(order.id)
    scoring, size = store.scores.scoring_of(order.id), None
    if not (scoring and root.is_dir() and _has_its_tasks(home, scoring)):
        if access := access_policy_of(home, store, order.member):
            access.check(spec)
            access.require_folders(spec)
        shutil.rmtree(root, ignore_errors=True)
        tasks = pin_tasks(home, spec, access, doing)
        scoring = Scoring(tasks, list(_pin_models(home, store, order, spec, tasks, doing)))
        size = size_of(spec, scoring, admitted_machines(store, order.id))
        Quotas(home, store, store.views.get(order.id).owner).check_size(size)
    with store.transaction():
        if not store.tokens.is_open(order):
            return
        if size:
            size.spec["priority"] = store.views.get(order.id).priority
            store.runs.set_size(order.id, size)
            store.scores.set_scoring(order.id, scoring)
            store.scores.clear(order.id)
        if is_done := not still_to_score(store, order.id):
            store.runs.transition(order.id, Trigger.REUSE, None, "every score was known")
    if is_done:
        shutil.rmtree(root, ignore_errors=True)


def _has_its_tasks(home: Home, scoring: Scoring) -> bool:
    try:
        for task in scoring.tasks:
            check(home, home.tasks / task.digest)
    except Damage:
        return False
    return True


def steps_of(home: Home, store: Store, run_id: str, wanted: str | list[int]) -> list[int]:
    weights = Weights(home, store)
    try:
        if wanted == "all":
            weights.choose(run_id, None)  # It refuses a run that has none, or lacks its newest.
            return CheckpointFolder(home.checkpoints(run_id)).steps()[::-1]
        asked = sorted(set(wanted)) if isinstance(wanted, list) else [wanted]
        return [weights.choose(run_id, None if each == "newest" else str(each)) for each in asked]
    except (NoCheckpoint, BadInput) as error:
        raise BadInput(f"run {run_id} is {store.runs.state(run_id)}, and {error}") from None


def _pin_models(
    home: Home, store: Store, order: PrepareRequest, spec: Evaluation, tasks: list[PinnedTask], doing: Doing
) -> Iterator[PinnedModel]:
    wanted: list[tuple[str, int | None]] = []
    for name in (each.name for each in spec.models):
        run_id = name.removeprefix(RUN_PREFIX)
        wanted += (
            [(name, None)]
            if name == run_id
            else [(run_id, n) for n in steps_of(home, store, run_id, spec.steps)]
        )
    if len(wanted) > MAX_MODELS:
        raise BadInput(f"an evaluation has {MAX_MODELS:,} checkpoints at most, and this has {len(wanted):,}")
    for number, (name, step) in enumerate(wanted):
        doing(f"fetching {name}")
        folder = home.scored_models(order.id) / str(number)
        if step is None:
            model = folders.copy_origin(name, folder, is_trusted=order.member is None)
            write_checksums(folder)
        else:
            model = folders.identity_of(home, store, name, step)
            if not all(store.scores.known(model, task) for task in tasks):
                folders.link_run(home, store, name, step, folder)
                write_checksums(folder)
        yield model


def checked_model(home: Home, store: Store, job: str, number: int) -> Path:
    """The folder of a pinned model, as it is about to be scored. A damaged one is taken again."""
    folder = home.scored_models(job) / str(number)
    scoring = store.scores.scoring_of(job)
    assert scoring
    model = scoring.models[number]
    try:
        if folder.is_dir() and not (folder / CHECKSUMS).exists():  # A release before 0.3.0 pinned it.
            return folder
        verify_folder(folder)
        return folder
    except Damage as damage:
        cause = str(damage)
    with suppress(Damage, NoCheckpoint, BadInput):
        if model.step is not None and folders.identity_of(home, store, model.name, model.step) == model:
            with scratch_folder(home.scratch) as fresh:
                folders.link_run(home, store, model.name, model.step, fresh)
                write_checksums(fresh)
                home.set_aside(folder)
                folder.parent.mkdir(parents=True, exist_ok=True)
                return fresh.rename(folder)
    home.set_aside(home.scored_models(job))  # A retry then pins every model anew.
    raise BadInput(f"its pinned copy is damaged ({cause}), and no sound one is left, so it was not scored")


def still_to_score(store: Store, job: str, only: int | None = None) -> list[tuple[int, PinnedTask]]:
    """Takes over whatever is known by now. Call it in a transaction."""
    scoring, left = store.scores.scoring_of(job), []
    assert scoring
    for number in range(len(scoring.models)) if only is None else [only]:
        for task in (each for each in scoring.tasks if not store.scores.get(job, number, each.digest)):
            if known := store.scores.known(model := scoring.models[number], task):
                keep_result(
                    store, job, number, model, task, Measured(replace(known.score, reused=True), known.items)
                )
            else:
                left.append((number, task))
    return left


def keep_result(
    store: Store, job: str, number: int, model: PinnedModel, task: PinnedTask, measured: Measured
) -> None:
    """Call it in a transaction."""
    score = replace(measured.score, model=model.name, step=model.step, task=task.name, label=task.label)
    store.scores.add(job, number, task.digest, model.digest, measured := Measured(score, measured.items))
    store.runs.set_step(job, store.scores.count(job))
    if model.step is not None and store.runs.exists(model.name):
        own = store.scores.add_to_run(model.name, model.step, task.digest, model.digest, measured)
        tokens = model.step * store.runs.size(model.name).tokens_per_step
        store.curves.annotate(model.name, {"step": model.step, "tokens": tokens} | own.as_record)
        store.archiving.note_change(model.name)


def scores_of(store: Store, run_id: str) -> Scores:
    """In an evaluation of several models, the best on each task is held against each other's last step."""
    from raytrain.evaluation.measures import difference, main_metric

    stored, differences = store.scores.of(run_id), []
    is_job = store.runs.kind(run_id) == EVALUATION
    for task in dict.fromkeys(each.task for each in stored) if is_job else ():
        own = (each for each in stored if each.task == task and None not in each.score.metrics.values())
        lasts = [list(steps)[-1] for _, steps in groupby(own, lambda each: each.score.model)]
        if len(lasts) < 2:
            continue
        metric = main_metric(lasts[0].score)
        lasts.sort(key=lambda each: each.score.metrics[metric] or 0, reverse=metric == "acc")
        best, *others = (store.scores.get(run_id, each.number, task) for each in lasts[:21])
        for other in others:
            assert best and other
            differences.append(difference(best, other, metric, (title_of(best.score), title_of(other.score))))
    runs = {each.score.model for each in stored if each.score.step is not None}
    names = {run: store.views.get(run).name for run in runs if store.runs.exists(run)}
    results = [replace(each.score, name=names.get(each.score.model)) for each in stored]
    return Scores(results, [each for each in differences if each])


def title_of(score: Score) -> str:
    """Without the service's folder of an upload."""
    name = re.sub(r"^/.*/(?=[^/]+$)", "", score.model)
    return name if score.step is None else f"{name}@{score.step}"
