"""The two training loops, each in its own process. They need only torch, transformers and accelerate."""

import gc
import resource
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.speed import works
from benchmarks.speed.works import Result, Work


def in_its_own_process(
    processes: ExitStack, loop: Callable[..., Result], work: Work, *arguments: Any
) -> Callable[..., Result]:
    """So that no side inherits another's allocator or compiled code. It takes changes to the work."""
    process = processes.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
    return lambda **changes: process.submit(_tidily, loop, replace(work, **changes), *arguments).result()


def _tidily(loop: Callable[..., Result], work: Work, *arguments: Any) -> Result:
    """It leaves the GPU's memory to the next side."""
    result = loop(work, *arguments)
    gc.collect()
    if work.on_gpu:
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
    return result


def write_random_batches(work: Work, path: Path) -> None:
    ids = np.random.default_rng(works.SEED).zipf(1.2, (work.steps, work.batch_size, work.seq_len + 1))
    np.save(path, ids % work.vocab)


def bare_loop(work: Work, batches_file: Path) -> Result:
    from raytrain.training import devices
    from raytrain.training.models.building import build_model
    from raytrain.training.objectives.fused_loss import FusedLoss
    from raytrain.training.optim.optimizer import ModelOptimizer, OptimizerConfig, OptimizerPart
    from raytrain.training.process_group import ProcessGroup
    from raytrain.training.step import Learner, StepConfig
    from raytrain.types.fast_paths import StepPlan

    batches = np.load(batches_file)[: work.steps]
    device = devices.claim_device(0 if work.on_gpu else None, work.cores or torch.get_num_threads(), False)
    devices.use_own_stream(device)
    model = build_model("llama", work.config(), works.SEED).to(device)
    plan = StepPlan("bf16" if work.bf16 else "fp32", work.batch_size, fast_paths=("fused_loss", "compile"))
    config = StepConfig(work.tokens_per_step, works.CLIP, works.SEED)
    adamw = OptimizerPart(partial(torch.optim.AdamW, betas=works.BETAS, eps=works.EPS, fused=True))
    optimizer = ModelOptimizer(model, OptimizerConfig([adamw], works.WEIGHT_DECAY), ProcessGroup())
    learner = Learner(FusedLoss(model), optimizer, plan, config, ProcessGroup())
    learner.compile(batches[0])
    if work.on_gpu:
        learner.capture(batches[0])
    logged_at = {}
    for step, batch in enumerate(batches, start=1):
        numbers = learner.step(step, batch, works.LR)
        if step % works.LOG_EVERY == 0 or step == work.steps:
            loss = numbers.tolist()[0]
            logged_at[step] = time.time()
    return Result(works.speed_of(work, logged_at), loss, _peak_bytes(work))


def trainer(
    work: Work, batches_file: Path, compiled: bool, logged_at: dict[int, float] | None = None
) -> Result:
    """Hugging Face's, with the settings that make it fastest."""
    import transformers as hf

    logged_at = {} if logged_at is None else logged_at
    latest = []
    rows = torch.from_numpy(np.load(batches_file))[: work.steps]

    class WholeBatches(torch.utils.data.Dataset):
        def __len__(self) -> int:
            return len(rows)

        def __getitem__(self, step: int) -> dict[str, torch.Tensor]:
            ids = rows[step, :, :-1].contiguous()
            targets = rows[step, :, 1:].contiguous()
            return {"input_ids": ids, "labels": targets, "shift_labels": targets}

    class Clock(hf.TrainerCallback):
        def on_step_end(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
            logged_at.setdefault(1, time.time())

        def on_log(self, arguments: Any, state: Any, control: Any, **_: Any) -> None:
            logged_at.setdefault(state.global_step, time.time())

    class Trainer(hf.Trainer):
        def get_train_dataloader(self) -> Any:
            return torch.utils.data.DataLoader(WholeBatches(), None, pin_memory=work.on_gpu)

        def training_step(self, *arguments: Any, **named: Any) -> torch.Tensor:
            latest[:] = [super().training_step(*arguments, **named)]  # its own log has only means
            return latest[0]

    torch.set_num_threads(work.cores or torch.get_num_threads())
    torch.manual_seed(works.SEED)
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**work.config()))
    with tempfile.TemporaryDirectory() as folder:
        settings = hf.TrainingArguments(
            folder,
            max_steps=work.steps,
            per_device_train_batch_size=work.batch_size,
            use_cpu=not work.on_gpu,
            bf16=work.bf16,
            torch_compile=compiled,
            optim="adamw_torch_fused",
            learning_rate=works.LR,
            lr_scheduler_type="constant",
            adam_beta1=works.BETAS[0],
            adam_beta2=works.BETAS[1],
            adam_epsilon=works.EPS,
            weight_decay=works.WEIGHT_DECAY,
            max_grad_norm=works.CLIP,
            logging_steps=works.LOG_EVERY,
            logging_nan_inf_filter=False,
            disable_tqdm=True,
            save_strategy="no",
            report_to="none",
        )
        training = Trainer(model, settings, callbacks=[Clock()])
        training.remove_callback(hf.PrinterCallback)
        training.train()
    return Result(works.speed_of(work, logged_at), latest[0].item(), _peak_bytes(work))


def _peak_bytes(work: Work) -> int:
    if work.on_gpu:
        return torch.cuda.max_memory_reserved()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
