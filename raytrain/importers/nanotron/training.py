"""nanotron's batch, optimizer, schedule, checkpoints and logging."""

import re

from raytrain.importers.config import ANY, COUNT, FLAG, INTEGER, NUMBER, SHARE, TEXT, WHOLE
from raytrain.importers.draft import SpecDraft
from raytrain.importers.nanotron.data import DEFAULT_SEED
from raytrain.spec.values import MAX_NAME_LENGTH

_PRECISIONS = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32"}


def carry_training(draft: SpecDraft) -> None:
    config = draft.config
    to = "train.batch_size"
    name = config.take(config.first("general.run", "general.name"), TEXT, "", "name")
    draft.set("name", re.sub(r"[_-]*%\w*?(?=[\W_]|$)", "", name)[:MAX_NAME_LENGTH] or None)  # as in %date
    draft.set_batch(
        config.take("tokens.micro_batch_size", COUNT, None, "train.micro_batch_size, train.batch_size"),
        config.take("tokens.batch_accumulation_per_replica", COUNT, 1, to),
        config.take("parallelism.dp", COUNT, None, to),
    )
    dtype = config.take("model.dtype", TEXT, "bfloat16", "train.precision").lower().removeprefix("torch.")
    draft.set("train.precision", _PRECISIONS.get(dtype, "bf16"))
    if dtype not in _PRECISIONS:
        config.lose("model.dtype", "bf16 is used instead")
    to = "train.activation_checkpointing"
    granularity = config.take("parallelism.recompute_granularity", TEXT, None, to)
    if config.take("parallelism.recompute_layer", FLAG, False, to) or granularity:
        draft.set(to, True)
    draft.carry(config.first("general.seed", "model.seed"), WHOLE, DEFAULT_SEED, "train.seed")
    draft.carry("logging.iteration_step_info_interval", COUNT, 1, "train.log_every")
    every = config.take("tokens.val_check_interval", INTEGER, 0, "train.eval_every")
    batches = config.take("tokens.limit_val_batches", INTEGER, 0, "train.eval_batches")
    draft.set_evaluation(max(0, every), max(0, batches))
    config.lose_if_on("tokens.limit_test_batches", "the test has the limit of validation", 0, batches)
    _carry_optimizer(draft)
    _carry_schedule(draft)
    _carry_checkpoints(draft)
    _carry_logging(draft)


def _scheduler(draft: SpecDraft) -> str:
    return draft.config.first("optimizer.learning_rate_scheduler", "learning_rate_scheduler")


def _carry_optimizer(draft: SpecDraft) -> None:
    config = draft.config
    at = "optimizer.optimizer_factory" if config.has("optimizer.optimizer_factory") else "optimizer"
    draft.set("optimizer.name", "adamw")
    if config.take(f"{at}.name", TEXT, "adamw", "optimizer.name").lower() != "adamw":
        config.lose(f"{at}.name", "AdamW is used instead")
    rate_key = config.first(f"{_scheduler(draft)}.learning_rate", "optimizer.learning_rate")
    if draft.carry(rate_key, NUMBER, None, "optimizer.lr") is None:
        draft.warn("The config gives no learning rate, so raytrain's default applies.")
    betas = {"adam_beta1": 0.9, "adam_beta2": 0.95}
    to = "optimizer.betas"
    draft.set(to, [config.take(f"{at}.{name}", SHARE, usual, to) for name, usual in betas.items()])
    draft.carry(f"{at}.adam_eps", NUMBER, None, "optimizer.eps")
    if draft.carry("optimizer.weight_decay", NUMBER, None, "optimizer.weight_decay"):
        draft.warn("nanotron also decays norms and biases; raytrain does not.", at="optimizer.weight_decay")
    config.lose_if_on("optimizer.weight_decay_exclude_named_params", "all matrices decay, and nothing else")
    draft.carry("optimizer.clip_grad", NUMBER, 0.0, "optimizer.clip")
    if config.take("optimizer.zero_stage", WHOLE, 0, "optimizer.shard"):
        draft.set("optimizer.shard", True)


def _carry_schedule(draft: SpecDraft) -> None:
    config = draft.config
    at = _scheduler(draft)
    steps = draft.values["train.steps"]
    warmup = config.take(f"{at}.lr_warmup_steps", WHOLE, 0, "schedule.warmup")
    rise = config.take(f"{at}.lr_warmup_style", TEXT, "linear", "schedule.warmup").lower()
    style = config.take(f"{at}.lr_decay_style", TEXT, "linear", "schedule.kind").lower()
    start = config.take(f"{at}.lr_decay_starting_step", WHOLE, warmup, "schedule.decay_start")
    # Not the rest of the run: nanotron's default leaves a late start out of the count.
    length = config.take(f"{at}.lr_decay_steps", INTEGER, steps - warmup, "schedule.decay_steps")
    min_lr = config.take(f"{at}.min_decay_lr", NUMBER, None, "schedule.min_lr")
    if style not in ("cosine", "linear", "1-sqrt"):
        config.lose(f"{at}.lr_decay_style", "a linear decay is used instead")
        style = "linear"
    if rise not in ("linear", "constant") or (rise == "constant" and start < warmup):
        config.lose(f"{at}.lr_warmup_style", "a linear warm-up is used instead")
    elif rise == "constant":
        warmup = 0
    elif not warmup and config.has(at):
        draft.warn("Without a warm-up, nanotron's first step has the rate 0; here it has the peak.")
    if min_lr is None or not (start or length):
        draft.set("schedule.kind", "constant")
        draft.set("schedule.warmup", warmup)
        return
    is_wsd = start > warmup or style == "1-sqrt"
    draft.set("schedule.kind", "wsd" if is_wsd else style)
    draft.set("schedule.warmup", warmup)
    draft.set("schedule.min_lr", min_lr)
    draft.set("schedule.decay", style if is_wsd else None)
    draft.set("schedule.decay_start", start if is_wsd or start != warmup else None)
    draft.set("schedule.decay_steps", max(0, length) if is_wsd or start + length != steps else None)


def _carry_checkpoints(draft: SpecDraft) -> None:
    config = draft.config
    if config.take("checkpoints.checkpoint_interval", INTEGER, 0, "checkpoint.every") > 0:
        draft.carry("checkpoints.checkpoint_interval", COUNT, None, "checkpoint.every")
        draft.set("checkpoint.keep", "all")
    if config.take("checkpoints.save_initial_state", FLAG, False, "checkpoint.at"):
        draft.set("checkpoint.at", [0])
    # Resuming from where it saves is how a run survives a restart, which raytrain does unasked.
    own = ("checkpoints.checkpoints_path", "s3_upload.upload_s3_path", "checkpoints.s3.upload_s3_path")
    for name in ("resume_checkpoint_path", "load_from_specific_checkpoint"):
        why = "nanotron's checkpoints are not read: the run starts from new weights"
        config.lose_if_on(f"checkpoints.{name}", why, *(config.get(key, ANY, None) for key in own))
    draft.carry(config.first("general.kill_switch_path", "kill_switch_path"), TEXT, None, "stop.file")


def _carry_logging(draft: SpecDraft) -> None:
    config = draft.config
    loggers = [
        f"{section}.{logger}_logger"
        for section in ("logging", "experiment_logger")
        for logger in ("tensorboard", "wandb")
    ]

    def key(name: str) -> str:
        return config.first(*(f"{logger}.{name}" for logger in loggers))

    folder = config.take(key("tensorboard_dir"), TEXT, None, "logging.tensorboard")
    draft.set_tensorboard("tensorboard_dir", folder)
    if draft.carry(key("wandb_project"), TEXT, None, "logging.wandb.project"):
        draft.carry(key("wandb_entity"), TEXT, None, "logging.wandb.entity")
    at = config.first("profiler", "profile")
    to = "logging.profile"
    if config.take(f"{at}.profiler_export_path", TEXT, None, to):
        idle = {"skip_first": 3, "wait": 1, "warmup": 1}
        start = 1 + sum(config.take(f"{at}.{name}", WHOLE, usual, to) for name, usual in idle.items())
        draft.set_profile(start, config.take(f"{at}.active", WHOLE, 1, to))
