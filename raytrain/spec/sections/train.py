"""The sections about a run's steps, and about the workers that take them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raytrain.spec.traits import Affects, Names
from raytrain.spec.values import (
    AnyCase,
    Auto,
    Conflict,
    Count,
    Duration,
    Interval,
    Number,
    PlainText,
    Section,
    Share,
    Size,
    Whole,
    derived,
    expect,
)

OPEN_KEYS = ("seq_len", "batch_size")
BUDGETS = ("steps", "tokens", "epochs", "time")
MAX_SECONDS = 366 * 86400
# Each entry has a step, the share of the schedule that was done after it, and the last step as then expected.
Pace = Annotated[list[tuple[Whole, Share, Count]], Field(min_length=1, max_length=1000)]
Switch = Annotated[bool | Auto, expect('true, false or "auto"')]
Budget = Annotated[Count | Auto, expect('a whole number above 0, such as 500 or 20M, or "auto"')]
WorkerRange = Annotated[str, Field(pattern=r"^[1-9][0-9]{0,5}\.\.[1-9][0-9]{0,5}$")]
Workers = Annotated[
    Count | Auto | WorkerRange, expect('a whole number above 0, a range such as 2..8, or "auto"')
]


class LossScale(Section):
    initial: Count = 65536
    """What the loss is multiplied by at first."""
    window: Count = 1000
    """It doubles after this many steps without an overflow."""
    hysteresis: Count = 1
    """It halves at each overflow from this one on, counted since it last doubled."""
    minimum: Count = 1
    """It falls no lower."""


class Train(Section):
    steps: Annotated[Count | None, Affects.COURSE] = None
    """Optimizer steps. Give this, `tokens`, `epochs` or `time`; only a constant rate needs no budget."""
    tokens: Budget | None = Field(default=None, exclude=True)
    """The token budget, rounded up to whole steps. `auto`: 20 for each weight of the blocks and the head."""
    epochs: Annotated[Number, Field(gt=0, le=1e6), expect("a number above 0")] | None = None
    """Passes over all sources. The run starts once they are tokenized to their ends."""
    time: Annotated[Duration, Field(le=MAX_SECONDS)] | None = None
    """Time in steps, in seconds or as `5m` or `12h`, without starting, compiling, validating and saving."""
    samples: Annotated[Count | None, Affects.EXECUTION] = None
    """The sequences that `epochs` came to, which the service fills in."""
    pace: Annotated[Pace | None, Affects.EXECUTION] = None
    """The steps that `time` came to, which the service fills in. With it, a run repeats them exactly."""
    seq_len: Annotated[Count, Affects.DATA_POSITION] = derived()
    """Tokens in a sequence. Default: the preset's; in a fine-tune, enough for its longest example."""
    batch_size: Annotated[Count, Affects.DATA_POSITION] = derived()
    """Sequences in an optimizer step, over all workers. Default: the preset's, or the recipe's."""
    micro_batch_size: Annotated[Count | Auto, expect('a whole number above 0, or "auto"')] = "auto"
    """Sequences in one forward pass of one worker, for gradient accumulation. `auto`: as many as fit."""
    precision: Annotated[Literal["auto", "bf16", "fp16", "fp32"], AnyCase] = "auto"
    """`bf16`, `fp16` or `fp32`, for the forward pass. `auto`: bf16 where it is faster; fp16 on a T4."""
    loss_scale: LossScale | None = None
    """How fp16's gradients are kept in range. A step that overflows is skipped."""
    activation_checkpointing: bool = False
    """Compute each block's activations again in the backward pass: far less memory, a third more time."""
    mask_end_tokens: bool = False
    """No loss at an end token, where the next document's first token would be guessed."""
    compile: Switch = "auto"
    """Use `torch.compile`. `auto`: where the run is long enough to repay it."""
    fused_loss: Switch = "auto"
    """Compute the output layer and the loss in chunks, in far less memory."""
    sparse_attention: Switch = "auto"
    """In compiled code on a GPU, skip the blocks of attention between packed examples."""
    cuda_graph: Switch = "auto"
    """Replay each step of a single GPU worker as one CUDA graph."""
    deterministic: bool = False
    """On a GPU, use only kernels that give the same bits every time, and no TF32. CPU runs always do."""
    seed: Whole = 0
    """Decides the initial weights, the order of the data and dropout."""
    log_every: Annotated[Count, Affects.EXECUTION] = 10
    """Steps between metric records. The first and the last step are always logged."""
    eval_every: Annotated[Interval, Affects.EXECUTION] = "auto"
    """Steps between validations. The last step is always validated. `auto`: by the run's length."""
    eval_batches: Count | None = None
    """The most batches that a validation, or the test, scores. The sources share them evenly."""
    sample_prompt: Annotated[str, Field(max_length=10_000), Affects.EXECUTION, Names.NOTHING] = ""
    """The start of the text that is sampled now and then, and at the last step."""
    sample_tokens: Annotated[Whole, Field(le=1000), Affects.EXECUTION] = 48
    """The length of those samples; 0 turns them off."""

    @model_validator(mode="before")
    @classmethod
    def _drop_auto_lengths(cls, given: Any) -> Any:
        """A fine-tune's resolved spec has `auto` for these two until its examples are measured."""
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if key not in OPEN_KEYS or value != "auto"}

    @model_validator(mode="after")
    def _check_budget(self) -> Self:
        budgets = [f"train.{key}" for key in BUDGETS if getattr(self, key)]
        if len(budgets) > 1:
            raise Conflict((), f"a run has one budget, and {budgets[0]} and {budgets[1]} are two")
        if self.samples and not self.epochs:
            raise Conflict("samples", "it is what train.epochs came to: leave it out")
        if self.pace and not self.time:
            raise Conflict("pace", "it is what train.time came to: leave it out")
        previous = -1
        for step, _, last_step in self.pace or ():
            if not previous < step < last_step:
                raise Conflict("pace", "its steps must rise, each below its last step: leave it out")
            previous = step
        return self


class Resources(Section):
    workers: Annotated[Workers, Names.NOTHING] = 1
    """Processes that share the batch. With `auto`, or a range such as `2..8`, a run grows into idle GPUs."""
    gpu: Annotated[Number | Auto, expect('0, a share such as 0.25, 1 or "auto"')] = "auto"
    """Each worker's share of one GPU, from 0 to 1. `auto`: what the run needs, or 0 without GPUs."""
    gpu_type: PlainText | None = None
    """Use only GPUs whose name contains this, such as `A100`."""
    cpus: Annotated[Whole | Auto, expect('a whole number or "auto"')] = "auto"
    """Cores reserved for each worker. `auto`: up to 8 on the CPU, none beside a GPU."""
    memory: Size | None = None
    """Host memory reserved for each worker, such as `8GB`. Default: an estimate, which `plan` shows."""

    @property
    def is_elastic(self) -> bool:
        return isinstance(self.workers, str)

    @property
    def least_workers(self) -> int:
        """The run starts with these, and is fitted to the machines with them."""
        return 1 if self.workers == "auto" else int(str(self.workers).partition("..")[0])

    @property
    def most_workers(self) -> int | None:
        """None for `auto`, which only the batch bounds."""
        return None if self.workers == "auto" else int(str(self.workers).rpartition("..")[2])

    @model_validator(mode="after")
    def _check_range(self) -> Self:
        if self.most_workers and self.most_workers < self.least_workers:
            raise Conflict(
                "workers", f"the least comes first, as in {self.most_workers}..{self.least_workers}"
            )
        return self

    @model_validator(mode="after")
    def _check_gpu(self) -> Self:
        if self.gpu != "auto" and self.gpu > 1:
            raise Conflict(
                "gpu", f"a worker uses one GPU at most; for {self.gpu:g} GPUs, set resources.workers"
            )
        if self.gpu == 0 and self.gpu_type:
            raise Conflict("gpu_type", "asks for a type of GPU, but resources.gpu is 0")
        return self
