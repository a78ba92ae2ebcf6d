"""GPT-NeoX's batch, precision, optimizer, schedule, checkpoints and logging."""

import math

from raytrain.importers.config import (
    COUNT,
    FLAG,
    INTEGER,
    NO_EFFECT,
    NUMBER,
    NUMBERS,
    TEXT,
    WHOLE,
    WHOLES,
    Config,
)
from raytrain.importers.draft import SpecDraft
from raytrain.spec.sections.outputs import MAX_EXTRA_CHECKPOINTS

_PRECISIONS = {"fp16": "fp16", "float16": "fp16", "bfloat16": "bf16", "bf16": "bf16", "fp32": "fp32"}
_MAX_SCALE_POWER = 49  # the largest that a count in a spec can hold


def carry_training(draft: SpecDraft) -> None:
    config = draft.config
    _carry_batch(draft)
    _carry_precision(draft)
    draft.carry("checkpoint_activations", FLAG, None, "train.activation_checkpointing")
    draft.carry("seed", WHOLE, 1234, "train.seed")
    draft.carry("log_interval", COUNT, 100, "train.log_every")
    every = config.take("eval_interval", WHOLE, 1000, "train.eval_every")
    batches = config.take("eval_iters", WHOLE, 100, "train.eval_batches")
    draft.set_evaluation(every, batches)
    if not batches and draft.values["data.validation"]:
        config.lose("eval_iters", "data that is held out is always scored")
    _carry_optimizer(draft)
    _carry_schedule(draft)
    _carry_checkpoints(draft)
    _carry_logging(draft)


def _carry_batch(draft: SpecDraft) -> None:
    config = draft.config
    to = "train.batch_size"
    micro_key = config.first("train_micro_batch_size_per_gpu", "batch_size")
    micro_batch = config.take(micro_key, COUNT, None, "train.micro_batch_size, train.batch_size")
    accumulation_key = config.first("gradient_accumulation_steps", "gas")
    accumulation = config.take(accumulation_key, COUNT, 1, to)
    if accumulation_key == "gas" and accumulation > 1:
        draft.warn(f"gas is read as {accumulation} accumulation steps, though GPT-NeoX overwrites that key.")
    total = config.take("train_batch_size", COUNT, None, to)
    if total is None:
        draft.set_batch(micro_batch, accumulation, _replicas(config))
    elif micro_batch and total % (micro_batch * accumulation) == 0:
        draft.set_batch(micro_batch, accumulation, total // (micro_batch * accumulation))
    else:
        draft.set(to, total)
        draft.set("train.micro_batch_size", micro_batch)


def _replicas(config: Config) -> int | None:
    """Not from world_size, which the launcher leaves at 1 in the command line."""
    nodes = config.get("num_nodes", INTEGER, 0)
    per_node = config.get("num_gpus", INTEGER, 0)
    if config.has("global_num_gpus"):
        keys = ["global_num_gpus"]
    elif nodes > 0 and per_node > 0:
        keys = ["num_gpus", "num_nodes"]
    else:
        return None
    gpus = math.prod(config.take(key, COUNT, 1, "train.batch_size") for key in keys)
    cuts = (config.get(f"{kind}_parallel_size", WHOLE, 1) or 1 for kind in ("pipe", "model", "context"))
    per_replica = math.prod(cuts)
    replicas, spare = divmod(gpus, per_replica)
    if spare:
        raise config.fault(keys[0], f"{gpus} GPUs do not divide into replicas of {per_replica}")
    return replicas


def _carry_precision(draft: SpecDraft) -> None:
    config = draft.config
    to = "train.precision"
    claims = {}  # in the order in which GPT-NeoX heeds them
    for key in (
        "precision",
        "fp16.enabled",
        "bf16.enabled",
        "deepspeed_extra_args.bf16.enabled",
        "fp16.type",
    ):
        if key.endswith(".enabled"):
            if config.take(key, FLAG, False, to):
                claims[key] = key.split(".")[-2]
        elif name := config.take(key, TEXT, None, to):
            if name.lower() not in _PRECISIONS:
                raise config.fault(key, "expected fp16, bfloat16 or fp32")
            claims[key] = _PRECISIONS[name.lower()]
    if list(claims) == ["fp16.type"]:
        config.ignore("fp16.type", NO_EFFECT)
        claims = {}
    chosen = next(iter(claims.values()), "fp32")
    draft.set(to, chosen)
    for key, claim in claims.items():
        if claim != chosen:
            both = " and ".join(name.replace("bf16", "bfloat16") for name in (chosen, claim))
            config.lose(key, f"the config says both {both}: {chosen} was chosen, by {next(iter(claims))}")
    if chosen == "fp16":
        _carry_loss_scale(draft)


def _carry_loss_scale(draft: SpecDraft) -> None:
    config = draft.config
    to = "train.loss_scale"
    power = config.take("fp16.initial_scale_power", WHOLE, 16, f"{to}.initial")
    fixed = config.take("fp16.loss_scale", NUMBER, 0, to)
    if fixed:
        config.lose("fp16.loss_scale", "the scale starts here, but is dynamic")
    draft.set(f"{to}.initial", math.ceil(fixed) or 2 ** min(power, _MAX_SCALE_POWER))
    draft.carry("fp16.loss_scale_window", COUNT, 1000, f"{to}.window")
    draft.set(f"{to}.hysteresis", config.take("fp16.hysteresis", WHOLE, 2, f"{to}.hysteresis") or 1)
    minimum = config.take("fp16.min_loss_scale", NUMBER, 1, f"{to}.minimum")
    draft.set(f"{to}.minimum", math.ceil(minimum) or 1)
    if minimum < 1:
        config.lose("fp16.min_loss_scale", "the scale falls no lower than 1")
    config.lose_if_on("fp16.consecutive_hysteresis", "overflows are counted since the last doubling", False)


def _carry_optimizer(draft: SpecDraft) -> None:
    config = draft.config
    draft.set("optimizer.name", "adamw")
    key = config.first("optimizer.type", "optimizer_type")
    # The fused Adam that GPT-NeoX builds decouples its weight decay.
    if config.take(key, TEXT, "adam", "optimizer.name").lower() not in ("adam", "adamw", "cpu_adam"):
        config.lose(key, "AdamW is used instead, with the same settings")
    draft.carry(config.first("optimizer.params.lr", "lr"), NUMBER, 0.001, "optimizer.lr")
    draft.carry("optimizer.params.betas", NUMBERS, [0.9, 0.999], "optimizer.betas")
    draft.carry("optimizer.params.eps", NUMBER, 1e-8, "optimizer.eps")
    decay_key = config.first("weight_decay", "optimizer.params.weight_decay")
    draft.carry(decay_key, NUMBER, 0.1, "optimizer.weight_decay")
    draft.carry(config.first("gradient_clipping", "clip_grad"), NUMBER, 1.0, "optimizer.clip")
    stage_key = config.first("zero_optimization.stage", "zero_stage")
    if config.take(stage_key, WHOLE, 0, "optimizer.shard"):
        draft.set("optimizer.shard", True)


def _carry_schedule(draft: SpecDraft) -> None:
    config = draft.config
    steps = draft.values["train.steps"]
    style = config.take("lr_decay_style", TEXT, "linear", "schedule.kind").lower()
    fraction = config.take("lr_decay_fraction", NUMBER, 1, "schedule.decay_steps")
    end_key = config.first("lr_decay_iters", "lr_decay_fraction")
    end = max(1, config.take("lr_decay_iters", WHOLE, math.floor(steps * fraction), "schedule.decay_steps"))
    exact_warmup = config.take("warmup", NUMBER, 0.01, "schedule.warmup") * end
    warmup = round(exact_warmup)
    min_lr = config.take("min_lr", NUMBER, 0.0, "schedule.min_lr")
    if style not in ("cosine", "linear", "constant"):
        config.lose("lr_decay_style", "a linear decay is used instead")
        if style == "exponential":
            min_lr = max(min_lr, draft.values["optimizer.lr"] / 2)  # where that decay ends
    draft.set("schedule.kind", style if style in ("cosine", "constant") else "linear")
    draft.set("schedule.warmup", warmup)
    if not math.isclose(warmup, exact_warmup):
        draft.warn(f"The warm-up of {exact_warmup:.10g} steps is rounded to {warmup}.", at="schedule.warmup")
    draft.set("schedule.min_lr", min_lr)
    if style == "constant":
        return
    if end != steps:
        draft.set("schedule.decay_steps", max(0, end - warmup))
    if style == "linear" and min_lr:
        draft.set("schedule.decay_to", 0, "GPT-NeoX's line aims at 0, and is cut off at min_lr")
    if style == "cosine" and end < steps - 1:
        config.lose(end_key, "GPT-NeoX's cosine rises again after this step; raytrain stays at min_lr")


def _carry_checkpoints(draft: SpecDraft) -> None:
    config = draft.config
    steps = draft.values["train.steps"]
    key = config.first("checkpoint_factor", "save_interval")
    extra = set(config.take("extra_save_iters", WHOLES, [], "checkpoint.at"))
    every = None
    if config.take("checkpoint_scale", TEXT, "linear", "checkpoint.every") == "log":
        step = factor = config.take(key, NUMBER, 0, "checkpoint.at")
        for _ in range(MAX_EXTRA_CHECKPOINTS):
            if factor <= 1 or step >= steps:
                break
            extra.add(round(step))
            step *= factor
    else:
        every = config.take(key, WHOLE, 0, "checkpoint.every") or None
    # A command line also has the list of all steps that are saved.
    saved = config.take("save_iters", WHOLES, [], "checkpoint.at")
    extra |= {step for step in saved if not (every and step and step % every == 0)}
    draft.set("checkpoint.every", every)
    draft.carry("keep_last_n_checkpoints", COUNT, "all" if every else None, "checkpoint.keep")
    draft.set("checkpoint.at", sorted(extra) or None)
    draft.set("stop.steps", config.take("exit_interval", WHOLE, 0, "stop.steps") or None)
    from_scratch = "GPT-NeoX's checkpoints are not read: the run starts from new weights"
    config.lose_if_on("finetune", from_scratch, False)
    is_restart = config.get("load", TEXT, None) == config.get("save", TEXT, None)
    if config.has("load") and (config.get("finetune", FLAG, False) or not is_restart):
        config.lose("load", from_scratch)


def _carry_logging(draft: SpecDraft) -> None:
    config = draft.config
    draft.carry("wandb_run_name", TEXT, None, "name")
    draft.set_tensorboard(
        "tensorboard_dir", config.take("tensorboard_dir", TEXT, None, "logging.tensorboard")
    )
    if config.take("use_wandb", FLAG, False, "logging.wandb"):
        draft.carry("wandb_project", TEXT, "neox", "logging.wandb.project")
        draft.carry("wandb_team", TEXT, None, "logging.wandb.entity")
        draft.carry("wandb_group", TEXT, None, "logging.wandb.group")
    if config.take("profile", FLAG, False, "logging.profile"):
        start = config.take("profile_step_start", WHOLE, 10, "logging.profile.start")
        stop = config.take("profile_step_stop", WHOLE, 12, "logging.profile.steps")
        draft.set_profile(start + 1, stop - start + 1)
