"""The whole spec. Validating one also resolves it: every default is filled in."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from raytrain.spec.model import Model
from raytrain.spec.sources import BYTES_VOCAB, Data, TrainTokenizer
from raytrain.spec.values import (
    AnyCase,
    Auto,
    Conflict,
    Count,
    Name,
    Number,
    Section,
    Share,
    Text,
    Whole,
    derived,
    expect,
)

MAX_SEQ_LEN = 2**20
MAX_BATCH_SIZE = 2**20
MAX_TOKENS = 10**15

Switch = Annotated[bool | Auto, expect('true, false or "auto"')]


class Train(Section):
    steps: Count = derived()
    """Optimizer steps. Give this or `tokens`."""
    tokens: Count | None = Field(default=None, exclude=True)
    """The token budget, rounded up to whole steps."""
    seq_len: Count = derived()
    """Tokens in a sequence. Default: the preset's."""
    batch_size: Count = derived()
    """Sequences in an optimizer step, over all workers. Default: the preset's."""
    micro_batch_size: Annotated[Count | Auto, expect('a whole number above 0, or "auto"')] = "auto"
    """Sequences in one forward pass of one worker."""
    precision: Annotated[Literal["auto", "bf16", "fp32"], AnyCase] = "auto"
    """Of the forward pass; weights stay fp32. `auto`: bf16 where it is faster."""
    compile: Switch = "auto"
    """Use `torch.compile`. `auto`: on the CPU, when the run is long enough to repay it."""
    fused_loss: Switch = "auto"
    """Compute the output layer and the loss in chunks, in far less memory. `auto`: on the CPU."""
    cuda_graph: Switch = "auto"
    """Replay each step of a single GPU worker as one CUDA graph. `auto`: off."""
    deterministic: bool = False
    """On a GPU, use only kernels that give the same bits every time. CPU runs always do."""
    seed: Whole = 0
    """Decides the initial weights, the order of the data and dropout."""
    log_every: Count = 10
    """Steps between metric records. The first and the last step are always logged."""
    eval_every: Count = derived()
    """Steps between validations. Default: the preset's. The last step is always validated."""
    sample_prompt: Annotated[str, Field(max_length=10_000)] = ""
    """The start of the text that is sampled now and then, and at the last step."""
    sample_tokens: Annotated[Whole, Field(le=1000)] = 48
    """The length of those samples; 0 turns them off."""


class Optimizer(Section):
    name: Annotated[Literal["adamw"], AnyCase] = "adamw"
    """The optimizer."""
    lr: Number = derived()
    """The peak learning rate. Default: the preset's."""
    betas: Annotated[tuple[Share, Share], expect("two numbers from 0 to below 1")] = (0.9, 0.95)
    """Adam's decay rates."""
    eps: Number = 1e-8
    """Adam's epsilon."""
    weight_decay: Number = 0.1
    """Applied to matrices, not to norms and biases."""
    clip: Number = 1.0
    """The largest gradient norm; 0 turns clipping off."""


class Schedule(Section):
    kind: Annotated[Literal["cosine"], AnyCase] = "cosine"
    """How the rate falls after the warm-up."""
    warmup: Whole = derived()
    """Steps over which the rate rises from 0. Default: a third of a short run, and 1,000 at most."""
    min_lr: Number = derived()
    """The rate at the end. Default: a tenth of the peak."""


class Checkpoint(Section):
    every: Count = derived()
    """Steps between checkpoints. Default: the preset's. The last step is always saved."""
    keep: Count = 2
    """How many of the newest are kept."""


class Resources(Section):
    workers: Count = 1
    """Processes that train together, each on its slice of the batch."""
    gpu: Annotated[Number | Auto, expect('0, a share such as 0.25, 1 or "auto"')] = "auto"
    """The share of one GPU for each worker. `auto`: what the run needs, or 0 without GPUs."""
    gpu_type: Text | None = None
    """Use only GPUs whose name contains this, such as `A100`."""
    cpus: Annotated[Whole | Auto, expect('a whole number or "auto"')] = "auto"
    """Cores reserved for each worker. `auto`: up to 8 on the CPU, none beside a GPU."""

    @model_validator(mode="after")
    def _check_gpu(self) -> Self:
        if self.gpu != "auto" and self.gpu > 1:
            raise Conflict(
                "gpu", f"a worker uses one GPU at most; for {self.gpu:g} GPUs, set resources.workers"
            )
        if self.gpu == 0 and self.gpu_type:
            raise Conflict("gpu_type", "asks for a type of GPU, but resources.gpu is 0")
        return self


class Spec(Section):
    """One training run."""

    name: Name = "run"
    """Default: the name of the spec's file."""
    model: Model = Field(default_factory=Model)
    data: Data
    train: Train
    optimizer: Optimizer = Field(default_factory=Optimizer)
    schedule: Schedule = Field(default_factory=Schedule)
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    resources: Resources = Field(default_factory=Resources)
    priority: Annotated[Literal["low", "normal", "high"], AnyCase] = "normal"
    """A higher priority starts first, and may preempt a lower one."""

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        preset = self.model.defaults
        self.train.default(seq_len=preset.seq_len, batch_size=preset.batch_size, eval_every=preset.interval)
        self._resolve_length()
        self.optimizer.default(lr=preset.lr)
        tenth = float(f"{self.optimizer.lr / 10:.12g}")
        warmup = max(min(self.train.steps // 3, 200), min(self.train.steps // 10, 1000))
        self.schedule.default(warmup=warmup, min_lr=tenth)
        self.model.config.setdefault("initializer_range", preset.init)
        self.checkpoint.default(every=preset.interval)
        self._resolve_vocabulary()
        self._resolve_stages()
        if self.resources.workers > self.train.batch_size:
            raise Conflict(
                ("resources", "workers"),
                f"{self.resources.workers} workers cannot share a batch of {self.train.batch_size}",
            )
        return self

    def _resolve_length(self) -> None:
        train = self.train
        if bool(train.steps) == bool(train.tokens):
            raise Conflict("train", "needs exactly one of train.steps and train.tokens")
        if train.tokens:
            train.steps, train.tokens = -(-train.tokens // self.tokens_per_step), None
        for key, limit in (("seq_len", MAX_SEQ_LEN), ("batch_size", MAX_BATCH_SIZE)):
            if getattr(train, key) > limit:
                raise Conflict(("train", key), f"the limit is {limit:,}")
        if self.total_tokens > MAX_TOKENS:
            raise Conflict(("train", "steps"), f"a run trains on {MAX_TOKENS:,} tokens at most")

    def _resolve_vocabulary(self) -> None:
        data, model = self.data, self.model
        if data.tokenizer is None:
            size = min(model.vocab or model.defaults.vocab, 2**20)
            data.tokenizer = TrainTokenizer(train=max(size, BYTES_VOCAB))
        if data.tokenizer == "none" and model.vocab is None:
            raise Conflict(("data", "tokenizer"), "without a tokenizer, model.vocab must be given")
        if isinstance(data.tokenizer, TrainTokenizer):
            self.fit_vocabulary(data.tokenizer.train)
        elif data.tokenizer == "bytes":
            self.fit_vocabulary(BYTES_VOCAB)

    def _resolve_stages(self) -> None:
        previous = -1
        for index, stage in enumerate(self.data.stages):
            step = stage.step if stage.step is not None else -(-(stage.tokens or 0) // self.tokens_per_step)
            if step <= previous:
                raise Conflict(("data", "stages", index), "must begin after the stage before it")
            stage.step, stage.tokens, previous = step, None, step

    def fit_vocabulary(self, tokenizer_size: int) -> None:
        """Give the model a row for each of the tokenizer's ids."""
        if self.model.vocab is None:
            self.model.vocab = tokenizer_size
        elif self.model.vocab < tokenizer_size:
            raise Conflict(
                ("model", "vocab"), f"{self.model.vocab:,} is less than the tokenizer's {tokenizer_size:,}"
            )

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.train.seq_len

    @property
    def total_tokens(self) -> int:
        return self.train.steps * self.tokens_per_step

    def to_json(self) -> dict[str, Any]:
        """Plain values that validate to the same spec."""
        return self.model_dump(mode="json", exclude_none=True)
