"""Evaluations: sizing them, and pinning the models and tasks that they score."""

import math
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from raytrain.archive.checking import check
from raytrain.artifacts.checkpoints import CheckpointFolder, NoCheckpoint
from raytrain.control.accounts.quotas import Quotas, access_policy_of
from raytrain.control.fitting.gpus import ASSUMED_GPU_BYTES, USABLE_GPU_MEMORY
from raytrain.control.fitting.resources import MAX_AUTO_CORES, admitted_machines
from raytrain.control.models import folders
from raytrain.control.models.scores import still_to_score
from raytrain.control.models.training_overlap import OverlapCounter
from raytrain.control.models.weights import Weights
from raytrain.data.loading.plans import DataPlan
from raytrain.data.selection.contamination import ItemText
from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.data.sources.recipes import digest_of
from raytrain.errors import BadInput, Damage
from raytrain.evaluation.reading import read_task
from raytrain.evaluation.tasks import keep_task
from raytrain.home import Home
from raytrain.spec import cost
from raytrain.spec.loading import parse_evaluation
from raytrain.spec.sections.evaluation import MAX_MODELS, Evaluation, Scored
from raytrain.spec.sections.references import RUN_PREFIX
from raytrain.spec.sections.sources import BYTES_PER_TOKEN
from raytrain.store import Store
from raytrain.store.runs import JobSize
from raytrain.store.tokens import PrepareRequest
from raytrain.types.lifecycle import Trigger
from raytrain.types.runs import Demand
from raytrain.types.scores import (
    PinnedMean,
    PinnedModel,
    PinnedTask,
    Scoring,
)
from raytrain.types.status import MachineType
from raytrain.utils import formatting as fmt
from raytrain.utils.checksums import CHECKSUMS, verify_folder, write_checksums
from raytrain.utils.scratch import scratch_folder

WORKING_BYTES = {"cpu": 2**28, "gpu": cost.GIB}  # for a batch's activations and logits
BYTES_PER_CHARACTER = 30  # of a task, once it is tokenized
ProgressCallback = Callable[[str], None]  # Its text becomes the reason why the run waits.


def size_of(spec: Evaluation, scoring: Scoring, machines: Sequence[MachineType]) -> JobSize:
    """One step is one model on one task. Until those are pinned, an evaluation has the smallest demand."""
    parameters = max((model.parameters for model in scoring.models), default=0)
    chars = sum(task.chars for task in scoring.tasks)
    host_bytes = cost.WORKER_BYTES + 4 * parameters + BYTES_PER_CHARACTER * chars
    writes_answers = any(task.is_written for task in scoring.tasks)
    cache_bytes = cost.kv_cache_budget(parameters) if writes_answers else 0
    gpu_sizes = [machine.gpu_bytes or ASSUMED_GPU_BYTES for machine in machines if machine.gpus]
    if gpu_sizes and not spec.cpu:
        demand = _gpu_demand(parameters, host_bytes, cache_bytes, gpu_sizes)
    else:
        packed_bytes = 4 * parameters if writes_answers else 0  # See training/inference/packed_weights.py.
        demand = _cpu_demand(parameters, host_bytes + cache_bytes + packed_bytes, machines)
    most_memory = max(machine.memory_bytes or math.inf for machine in machines)
    if demand.memory_bytes > most_memory:
        limit = f"the cluster can give a worker {fmt.gibibytes(most_memory)} at most"
        raise BadInput(f"it needs about {fmt.gibibytes(demand.memory_bytes)} of memory, but {limit}")
    steps = len(scoring.models) * (len(scoring.tasks) + len(scoring.means)) or len(spec.models) * len(
        spec.tasks
    )
    return JobSize(
        spec=spec.to_json(),
        parameters=parameters,
        total_steps=steps,
        tokens_per_step=0,
        flops_per_step=2 * parameters * chars / BYTES_PER_TOKEN / max(1, len(scoring.tasks)),
        demand=demand,
        last_step=steps,
    )


def _gpu_demand(parameters: int, host_bytes: int, cache_bytes: int, gpu_sizes: Sequence[int]) -> Demand:
    needed = cost.CUDA_CONTEXT_BYTES + WORKING_BYTES["gpu"] + 5 * parameters + cache_bytes
    large_enough = [size for size in gpu_sizes if needed <= size * USABLE_GPU_MEMORY]
    if not large_enough:
        raise BadInput(f"it needs {fmt.gibibytes(needed)} of a GPU, and none has that: --cpu takes cores")
    share = math.ceil(needed / min(large_enough) / cost.MIN_GPU_SHARE) * cost.MIN_GPU_SHARE
    return Demand(gpu=share, gpu_bytes=needed, memory_bytes=host_bytes + cost.CUDA_HOST_BYTES)


def _cpu_demand(parameters: int, host_bytes: int, machines: Sequence[MachineType]) -> Demand:
    cores = min(MAX_AUTO_CORES, max((machine.cpus for machine in machines), default=0))
    if not cores:
        raise BadInput("the cluster has no cores for it")
    return Demand(cpus=cores, memory_bytes=host_bytes + parameters + WORKING_BYTES["cpu"])


def pin_tasks(
    home: Home, settings: Scored, access: AccessPolicy | None, doing: ProgressCallback
) -> tuple[Scoring, dict[str, list[ItemText]]]:
    """Reads each task's items, and stores them in the home by their hash. Also returns their texts."""
    tasks = []
    means = []
    texts = {}
    names = {source.name for source in settings.tasks}
    for source in settings.tasks:
        doing(f"reading the task {source.name}")
        read = read_task(source, settings, access)
        parts = []
        for name, each in read.items():
            if len(read) > 1:
                name = _free_name(name, source.name, names)
            digest = keep_task(home.tasks, each.task)
            chars = sum(item.chars for item in each.task.items)
            is_written = each.task.form == "written"
            label = settings.label_of(name)
            parts.append(PinnedTask(name, label, digest, chars, tuple(each.departures), is_written))
            texts[digest] = each.texts
        tasks += parts
        if len(parts) > 1:
            digest = digest_of(sorted(part.digest for part in parts))
            labels = tuple(part.label for part in parts)
            means.append(PinnedMean(source.name, settings.label_of(source.name), digest, labels))
    return Scoring(tasks, means=means), texts


def _free_name(name: str, folder: str, taken: set[str]) -> str:
    """Two folders may each have a file of one name."""
    while name in taken:
        name = f"{folder}_{name}"
    taken.add(name)
    return name


def prepare(home: Home, store: Store, request: PrepareRequest, doing: ProgressCallback) -> None:
    """Pins an evaluation's tasks and models, unless it is resumed and still has them.

    If all its scores are known already, it ends here and never takes a worker.
    """
    job = request.id
    spec = parse_evaluation(store.runs.spec(job))
    models_folder = home.scored_models(job)
    scoring = store.scores.scoring_of(job)
    size = None
    if not (scoring and models_folder.is_dir() and _are_tasks_sound(home, scoring)):
        scoring = _pin(home, store, request, spec, doing)
        size = size_of(spec, scoring, admitted_machines(store, job))
        Quotas(home, store, store.views.get(job).owner).check_size(size)
    with store.transaction():
        if not store.tokens.is_open(request):
            return
        if size:
            size.spec["priority"] = store.views.get(job).priority  # It may have changed meanwhile.
            store.runs.set_size(job, size)
            store.scores.set_scoring(job, scoring)
            store.scores.clear(job)
        is_done = not still_to_score(store, job)
        if is_done:
            store.runs.transition(job, Trigger.REUSE, reason=None, event="every score was known")
    if is_done:
        shutil.rmtree(models_folder, ignore_errors=True)


def _pin(
    home: Home, store: Store, request: PrepareRequest, spec: Evaluation, doing: ProgressCallback
) -> Scoring:
    access = access_policy_of(home, store, request.member)
    if access:
        access.check(spec)
        access.require_folders(spec)
    shutil.rmtree(home.scored_models(request.id), ignore_errors=True)
    scoring, texts = pin_tasks(home, spec, access, doing)
    models = list(_pin_models(home, store, request, spec, scoring.tasks, doing))
    counter = OverlapCounter(home, store, texts)
    overlaps = {}
    text_only = []
    for run_id in dict.fromkeys(model.name for model in models if model.step is not None):
        doing(f"looking for the items in the training text of {run_id}")
        overlaps[run_id] = counter.of(run_id)
        if not DataPlan.from_json(store.runs.data_plan(run_id)).knows_chats:
            text_only.append(run_id)
    return Scoring(scoring.tasks, models, scoring.means, overlaps, text_only)


def _are_tasks_sound(home: Home, scoring: Scoring) -> bool:
    try:
        for task in scoring.tasks:
            check(home, home.tasks / task.digest)
    except Damage:
        return False
    return True


def steps_of(home: Home, store: Store, run_id: str, wanted: str | list[int]) -> list[int]:
    """Resolves `all`, `newest`, `best` or a list to steps at which the run has a checkpoint."""
    weights = Weights(home, store)
    try:
        if wanted == "all":
            weights.choose(run_id, None)  # This refuses a run that has no checkpoint, or lacks its newest.
            return CheckpointFolder(home.checkpoints(run_id)).steps()[::-1]
        if isinstance(wanted, list):
            return [weights.choose(run_id, str(step)) for step in sorted(set(wanted))]
        return [weights.choose(run_id, None if wanted == "newest" else wanted)]
    except (NoCheckpoint, BadInput) as error:
        raise BadInput(f"run {run_id} is {store.runs.state(run_id)}, and {error}") from None


def _pin_models(
    home: Home,
    store: Store,
    request: PrepareRequest,
    spec: Evaluation,
    tasks: list[PinnedTask],
    doing: ProgressCallback,
) -> Iterator[PinnedModel]:
    for number, (name, step) in enumerate(_checkpoints_to_score(home, store, spec)):
        doing(f"fetching {name}")
        folder = home.scored_models(request.id) / str(number)
        if step is None:
            model = folders.copy_origin(name, folder, is_trusted=request.member is None)
            write_checksums(folder)
        else:
            model = folders.identity_of(home, store, name, step)
            if not all(store.scores.known(model, task) for task in tasks):
                folders.link_run(home, store, name, step, folder)
                write_checksums(folder)
        yield model


def _checkpoints_to_score(home: Home, store: Store, spec: Evaluation) -> list[tuple[str, int | None]]:
    """Each is a run's id with a step, or a folder or Hub id with None."""
    wanted: list[tuple[str, int | None]] = []
    for model in spec.models:
        if model.name.startswith(RUN_PREFIX):
            run_id = model.name.removeprefix(RUN_PREFIX)
            wanted += [(run_id, step) for step in steps_of(home, store, run_id, spec.steps)]
        else:
            wanted.append((model.name, None))
    if len(wanted) > MAX_MODELS:
        raise BadInput(f"an evaluation has {MAX_MODELS:,} checkpoints at most, and this has {len(wanted):,}")
    return wanted


def checked_model(home: Home, store: Store, job: str, number: int) -> Path:
    """Verifies a pinned model and returns its folder. A damaged copy is taken from its run again."""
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
