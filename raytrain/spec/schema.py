"""The whole spec. Validating one also resolves it: every default is filled in."""

from copy import deepcopy
from typing import Annotated, Any, Literal, Self

from pydantic import Field, PrivateAttr, model_validator

import raytrain.spec.own_code as own_code
import raytrain.spec.shapes as shapes
import raytrain.spec.tuned as tuned
import raytrain.spec.weights as weights
from raytrain.errors import Key
from raytrain.spec.presets import preference_rate
from raytrain.spec.sections.evaluation import Eval
from raytrain.spec.sections.factories import Loss, ModelStep, ObjectiveSection, OwnFunction
from raytrain.spec.sections.model import Model
from raytrain.spec.sections.objectives import Distill, Dpo
from raytrain.spec.sections.optimizer import Optimizer, Schedule, in_steps
from raytrain.spec.sections.outputs import Checkpoint, Logging, Publish, Stop
from raytrain.spec.sections.sources import BYTES_VOCAB, Data, TrainTokenizer
from raytrain.spec.sections.train import BUDGETS, OPEN_KEYS, LossScale, Resources, Train
from raytrain.spec.traits import Affects, Names
from raytrain.spec.values import (
    MAX_COUNT,
    AnyCase,
    Conflict,
    Name,
    PlainText,
    Section,
    Tags,
)

MAX_SEQ_LEN = 2**20
MAX_BATCH_SIZE = 2**20
MAX_TOKENS = 10**15
TOKENS_PER_WEIGHT = 20  # Chinchilla's

RecipeName = Literal["classic", "tuned"]


class Spec(Section):
    """One training run."""

    name: Annotated[Name, Affects.NOTHING] = "run"
    """Commands take it in place of an id, and mean the newest run that has it. Default: the file's name."""
    project: Annotated[Name | None, Affects.NOTHING] = None
    """What it belongs to. `ls` and the page filter by it."""
    tags: Annotated[Tags | None, Names.NOTHING, Affects.NOTHING] = None
    """Words to find it by, such as `[baseline, paper]`."""
    note: Annotated[PlainText | None, Affects.NOTHING] = None
    """Why it was run."""
    recipe: Annotated[RecipeName, AnyCase, Affects.WEIGHTS] = "classic"
    """The defaults for new weights. `tuned` derives them from the size and the budget, and learns faster."""
    model: Model = Field(default_factory=Model)
    data: Data
    train: Train = Field(default_factory=Train)
    optimizer: Optimizer = Field(default_factory=Optimizer)
    loss: Annotated[Loss | None, Affects.RESULT] = None
    distill: Annotated[Distill | None, Affects.RESULT] = None
    dpo: Annotated[Dpo | None, Affects.RESULT] = None
    schedule: Annotated[Schedule, Affects.COURSE] = Field(default_factory=Schedule)
    eval: Annotated[Eval | None, Affects.EXECUTION] = None
    checkpoint: Checkpoint = Field(default_factory=Checkpoint)
    stop: Annotated[Stop, Affects.COURSE] = Field(default_factory=Stop)
    logging: Annotated[Logging, Affects.EXECUTION] = Field(default_factory=Logging)
    publish: Annotated[Publish | None, Affects.NOTHING] = None
    resources: Annotated[Resources, Affects.EXECUTION] = Field(default_factory=Resources)
    priority: Annotated[Literal["low", "normal", "high"], AnyCase, Affects.NOTHING] = "normal"
    """`low`, `normal` or `high`. A higher one starts first, and may preempt a lower one."""
    code: Annotated[Annotated[str, Field(pattern="^[0-9a-f]{24}$")] | None, Names.NOTHING] = None
    """The hash of the spec's own code, which the service fills in."""
    # Until a fine-tune's examples are measured: how each key that follows from `seq_len` was given.
    _open_length: dict[str, dict[str, Any]] = PrivateAttr(default_factory=dict)
    # Until a budget in epochs or time is settled: the same for each key that follows from its tokens.
    _open_budget: dict[str, dict[str, Any]] = PrivateAttr(default_factory=dict)

    @model_validator(mode="after")
    def _resolve(self) -> Self:
        if not self.model.base:
            try:
                self._resolve_new_model()
            except Conflict as error:
                raise Conflict(("model", *error.key), str(error)) from None
        if self.train.time or (self.train.epochs and not self.train.samples):
            self._leave_budget_open()
        if self.dpo:
            self._resolve_dpo()
        self._resolve_seq_len()
        if self.train.precision == "fp16":
            self.train.default(loss_scale=LossScale())
        self._resolve_vocabulary()
        self._resolve_length()
        if self.is_tuned:
            tuned.choose_optimizer(self)
            tuned.choose_schedule(self)
        self._resolve_optimizer()
        self._resolve_schedule()
        self._check_context()
        own_code.check(self)
        self._check_objectives()
        self._check_head()
        self._resolve_stages()
        if self.eval and self.data.tokenizer == "none":
            raise Conflict("eval", "tasks are text, so data.tokenizer cannot be none")
        self._resolve_decontamination()
        is_batch_open = "train" in self._open_budget  # It is checked again once it is settled.
        if self.resources.least_workers > self.train.batch_size and not is_batch_open:
            raise Conflict(
                ("resources", "workers"),
                f"{self.resources.least_workers} workers cannot share a batch of {self.train.batch_size}: "
                "ask for fewer or for auto, or raise train.batch_size",
            )
        return self

    def _resolve_seq_len(self) -> None:
        train = self.train
        seq_len = self.model.defaults.seq_len
        if self.model.base and "seq_len" not in train.model_fields_set:
            self._leave_length_open()
            for positions in (self.model.config.get("n_positions"), self.teacher_positions):
                if isinstance(positions, int) and positions > 0:
                    seq_len = min(seq_len, positions)
        train.default(seq_len=seq_len)

    def _resolve_dpo(self) -> None:
        if not self.model.base:
            raise Conflict("dpo", "it tunes a model, which is also its reference: set model.from")
        if self.train.mask_end_tokens:
            raise Conflict(("train", "mask_end_tokens"), "it is for documents, and dpo trains on answers")
        # Dropout would make the model differ from its reference before it has learnt anything.
        self.model.default(dropout=0.0)

    def _leave_length_open(self) -> None:
        """The spec resolves with the usual length, and its JSON keeps what another length would change."""
        train = self.train
        given: dict[str, dict[str, Any]] = {"train": {}, "schedule": {}, "data": {}}
        for key in OPEN_KEYS:
            if key not in train.model_fields_set:
                given["train"][key] = "auto"
        if train.tokens:
            given["train"] |= {"steps": None, "tokens": train.tokens}
            has_warmup = "warmup" in self.schedule.model_fields_set
            given["schedule"]["warmup"] = self.schedule.warmup if has_warmup else None
        if any(stage.tokens for stage in self.data.stages):
            given["data"]["stages"] = [stage.model_dump(exclude_none=True) for stage in self.data.stages]
        self._open_length = given

    def _leave_budget_open(self) -> None:
        """The spec resolves with stand-ins for these defaults, and its JSON leaves them out."""
        defaults = {"schedule": ["warmup"]}
        if self.is_tuned:
            defaults = {
                "train": ["batch_size"],
                "optimizer": ["betas"],
                "schedule": ["warmup", "decay_start"],
            }
        for name, keys in defaults.items():
            missing = [key for key in keys if key not in getattr(self, name).model_fields_set]
            if missing:
                self._open_budget[name] = dict.fromkeys(missing)
        if "train" in self._open_budget and any(stage.tokens for stage in self.data.stages):
            stages = [stage.model_dump(exclude_none=True) for stage in self.data.stages]
            self._open_budget["data"] = {"stages": stages}

    def _resolve_new_model(self) -> None:
        model = self.model
        if self.is_tuned:
            tuned.choose_architecture(model)
        if model.parameters:
            shapes.take_nearest(model, model.vocab or self._tokenizer_size(), self.train.seq_len)
        if self.is_tuned:
            tuned.choose_heads(model)
        model.complete_shape()
        if "initializer_range" in model.config:
            model.default(init=model.config["initializer_range"])
        if self.is_tuned:
            tuned.choose_first_weights(model)
        model.default(init=model.defaults.init)
        model.check()

    def _tokenizer_size(self) -> int | None:
        """None if it goes by the model's shape."""
        tokenizer = self.data.tokenizer
        if isinstance(tokenizer, TrainTokenizer):
            return tokenizer.train
        if tokenizer not in (None, "bytes") or (self.distill and not tokenizer):
            raise Conflict(
                "parameters", "it counts the embedding, so with this tokenizer it needs model.vocab"
            )
        return BYTES_VOCAB if tokenizer else None

    def _resolve_optimizer(self) -> None:
        optimizer = self.optimizer
        model = self.model
        preset = self.model.defaults
        optimizer.default(name="muon" if preset.muon_lr and not optimizer.factory else "adamw")
        if not model.is_known:  # The default rate of a fine-tune goes by the model's size.
            return
        if self.dpo:
            optimizer.default(lr=preference_rate(preset.lr))
        optimizer.default(lr=(optimizer.name == "muon" and preset.muon_lr) or preset.lr)

    def _check_head(self) -> None:
        optimizer = self.optimizer
        is_tied = self.model.is_known and self.model.tied
        if optimizer.head_lr_scale and is_tied:
            raise Conflict(
                ("optimizer", "head_lr_scale"), "the head is the embedding, and takes embedding_lr_scale"
            )
        if optimizer.muon_head and optimizer.name != "muon":
            raise Conflict(("optimizer", "name"), "it must be muon while optimizer.muon_head is on")
        if optimizer.muon_head and is_tied:
            raise Conflict(("optimizer", "muon_head"), "the head is the embedding, which AdamW takes")

    def _resolve_length(self) -> None:
        train = self.train
        model = self.model
        optimal = TOKENS_PER_WEIGHT * (weights.in_blocks(model) + model.rows * model.hidden)
        if train.tokens == "auto" and (model.base or model.factory):
            raise Conflict(("train", "tokens"), "auto is for a new model of a known family: give a number")
        budget = optimal if train.tokens == "auto" else train.tokens
        if self.is_tuned:
            tokens = budget or (train.samples or 0) * train.seq_len or optimal
            train.default(batch_size=tuned.batch_size(tokens, train.seq_len))
        train.default(batch_size=model.defaults.batch_size)
        if not any(getattr(train, key) for key in BUDGETS) and self.schedule.kind != "constant":
            budgets = "train.steps, train.tokens, train.epochs or train.time"
            raise Conflict("train", f"needs a budget: {budgets}, unless schedule.kind is constant")
        if train.epochs:
            self._check_epochs()
        if budget:
            train.steps = -(-budget // self.tokens_per_step)
            train.tokens = None
        for key, limit in (("seq_len", MAX_SEQ_LEN), ("batch_size", MAX_BATCH_SIZE)):
            if getattr(train, key) > limit:
                raise Conflict(("train", key), f"the limit is {limit:,}")
        if (self.total_tokens or 0) > MAX_TOKENS:
            raise Conflict(("train", "steps"), f"a run trains on {MAX_TOKENS:,} tokens at most")

    def _check_epochs(self) -> None:
        if self.data.stages:
            raise Conflict(
                ("data", "stages"), "train.epochs takes all of each source: give train.tokens instead"
            )
        for index, source in enumerate(self.data.sources):
            if source.weight is not None and len(self.data.sources) > 1 and not self.train.samples:
                raise Conflict(
                    ("data", "sources", index, "weight"),
                    "train.epochs takes all of each source: give no weights, or train.tokens instead",
                )

    def _resolve_schedule(self) -> None:
        schedule = self.schedule
        steps = None if self.train.time else self.planned_steps
        schedule.check_kind()
        for key in ("decay_start", "decay_steps"):
            value = getattr(schedule, key)
            if self.train.time and isinstance(value, int) and value:
                raise Conflict(("schedule", key), "with train.time it is a share of the time, such as 20%")
        length = steps or 600
        warmup = max(min(length // 3, 200), min(length // 10, 1000))
        schedule.default(warmup=warmup)
        if "lr" in self.optimizer.model_fields_set:
            schedule.default(min_lr=float(f"{self.optimizer.lr / 10:.12g}"))
        if self.train.time or (self.train.epochs and not steps):
            return  # A share stays one, since the steps are not known.
        if not steps and isinstance(schedule.warmup, float):
            raise Conflict(("schedule", "warmup"), "a run without an end needs its warm-up in steps")
        schedule.warmup = in_steps(schedule.warmup, length)

    def _check_objectives(self) -> None:
        names = list(self.objectives)
        if len(names) > 1:
            raise Conflict(names[1], f"a run has one objective, and {names[0]} is another")
        if names and self.train.fused_loss is True:
            raise Conflict(("train", "fused_loss"), f"it computes the plain loss, and not that of {names[0]}")

    def _check_context(self) -> None:
        positions = self.model.config.get("n_positions")
        if isinstance(positions, int) and positions < self.train.seq_len:
            raise Conflict(("train", "seq_len"), f"the model has only {positions:,} positions")
        if self.teacher_positions and self.teacher_positions < self.train.seq_len:
            raise Conflict(("train", "seq_len"), f"the teacher has only {self.teacher_positions:,} positions")

    def _resolve_vocabulary(self) -> None:
        data = self.data
        model = self.model
        added = len(data.special_tokens or ())
        if data.tokenizer is None and (model.base or self.checkpoint.start or self.distill):
            return
        if data.tokenizer is None:
            size = min(model.vocab - added if model.vocab else model.defaults.vocab, 2**20)
            data.tokenizer = TrainTokenizer(train=max(size, BYTES_VOCAB))
        if data.tokenizer == "none" and model.vocab is None and not model.base:
            raise Conflict(("data", "tokenizer"), "without a tokenizer, model.vocab must be given")
        knows_end = (
            data.tokenizer != "none" or model.base or isinstance(model.config.get("eos_token_id"), int)
        )
        if self.train.mask_end_tokens and not knows_end:
            raise Conflict(
                ("train", "mask_end_tokens"), "without a tokenizer, it needs model.config.eos_token_id"
            )
        if model.base:
            if isinstance(data.tokenizer, TrainTokenizer):
                raise Conflict(
                    ("data", "tokenizer"), "a new tokenizer would not fit the weights of model.from"
                )
        elif isinstance(data.tokenizer, TrainTokenizer):
            self.fit_vocabulary(data.tokenizer.train + added)
        elif data.tokenizer == "bytes":
            self.fit_vocabulary(BYTES_VOCAB + added)

    def _resolve_stages(self) -> None:
        previous = -1
        for index, stage in enumerate(self.data.stages):
            step = stage.step if stage.step is not None else -(-(stage.tokens or 0) // self.tokens_per_step)
            if step <= previous:
                raise Conflict(("data", "stages", index), "must begin after the stage before it")
            stage.step = step
            stage.tokens = None
            previous = step

    def _resolve_decontamination(self) -> None:
        for index, source in enumerate(self.data.sources):
            if source.decontaminate is not True:
                continue
            if self.eval is None:
                key = ("data", "sources", index, "decontaminate")
                raise Conflict(key, "true means the tasks of the eval section, and the spec has none")
            source.decontaminate = [task.model_copy(deep=True) for task in self.eval.tasks]

    def fit_vocabulary(self, tokenizer_size: int) -> None:
        """Give the model a row for each of the tokenizer's ids."""
        if self.model.vocab is None:
            self.model.vocab = self.model.padded(tokenizer_size)
        elif self.model.vocab < tokenizer_size:
            raise Conflict(
                ("model", "vocab"), f"{self.model.vocab:,} is less than the tokenizer's {tokenizer_size:,}"
            )

    @property
    def own_functions(self) -> dict[Key, OwnFunction]:
        """All that the spec names of its own code, and what it inherits, by key."""
        named: dict[Key, OwnFunction] = {}
        for index, step in enumerate(self.model.inherited or ()):
            named["model", "inherited", index] = OwnFunction(step.function, step.options)
        for name, key in own_code.KEYS:
            section = getattr(self, name)
            if section and getattr(section, key):
                named[name, key] = OwnFunction(getattr(section, key), section.options)
        return named

    @property
    def model_steps(self) -> list[ModelStep]:
        """The calls that make a model of the spec's own, in order."""
        model = self.model
        steps = list(model.inherited or ())
        function = model.factory or model.patch
        if function:
            # A patch's weights must not repeat the draws that made the model's.
            seed = self.train.seed if model.factory else (self.train.seed + 1 + len(steps)) % MAX_COUNT
            steps.append(
                ModelStep(function=function, options=model.options, seed=seed, is_factory=bool(model.factory))
            )
        return steps

    @property
    def has_factories(self) -> bool:
        """Whether it builds a whole part of the step itself, so that `auto` can assume nothing about it."""
        return bool(self.model.has_a_factory or self.optimizer.factory or (self.loss and self.loss.factory))

    @property
    def trains_with_own_code(self) -> bool:
        """A transform does not count, since it runs in the token cache."""
        return self.has_factories or self.model.is_own

    @property
    def objectives(self) -> dict[str, ObjectiveSection]:
        """The sections that choose one. Without any, the run minimises the next token's cross-entropy."""
        return {name: part for name, part in self if isinstance(part, ObjectiveSection) and part.is_active}

    @property
    def always_needs_its_base(self) -> bool:
        """Even beside a checkpoint: an adapter and a patch go on top of it, and it is DPO's reference."""
        return bool(self.model.lora or self.model.is_own or self.dpo)

    @property
    def teacher_positions(self) -> int | None:
        """Past them, its predictions are of no use. It is None until the teacher's config has been read."""
        return self.distill.size.positions if self.distill and self.distill.size else None

    @property
    def may_fuse_loss(self) -> bool:
        """Whether `train.fused_loss: auto` may turn it on."""
        return not (self.has_factories or self.objectives)

    @property
    def is_length_open(self) -> bool:
        """Whether `train.seq_len` has yet to be fitted to a fine-tune's examples."""
        return bool(self._open_length)

    @property
    def is_budget_open(self) -> bool:
        """Whether some defaults wait for the tokens that `train.epochs` or `train.time` comes to."""
        return bool(self._open_budget or (self.train.epochs and not self.train.samples))

    @property
    def takes_a_recipe(self) -> bool:
        """A recipe is for new weights, with an optimizer that it knows."""
        return not (self.model.base or self.optimizer.factory)

    @property
    def is_tuned(self) -> bool:
        return self.recipe == "tuned" and self.takes_a_recipe

    @property
    def has_dropout(self) -> bool:
        model = self.model
        configured = map(model.config.get, model.kind.dropout_fields)
        return any([model.dropout, model.lora and model.lora.dropout, *configured])

    @property
    def data_seed(self) -> int:
        return self.train.seed if self.data.seed is None else self.data.seed

    @property
    def tokens_per_step(self) -> int:
        return self.train.batch_size * self.train.seq_len

    @property
    def planned_steps(self) -> int | None:
        """The schedule's length. Of epochs it is known once the data is, and of a time once that has run."""
        train = self.train
        if train.samples:
            return -(-train.samples // train.batch_size)
        if train.pace:
            return train.pace[-1][-1]
        return train.steps

    @property
    def total_tokens(self) -> int | None:
        return self.planned_steps and self.planned_steps * self.tokens_per_step

    @property
    def last_step(self) -> int:
        """The last that is trained, unless a kill switch or the clock stops the run sooner."""
        by_tokens = -(-(self.stop.tokens or MAX_TOKENS) // self.tokens_per_step)
        return min(filter(None, (self.planned_steps, self.stop.steps, by_tokens)))

    def is_scored_at(self, step: int) -> bool:
        """Besides the last step. The spec's intervals must be resolved."""
        if self.eval is None:
            return False
        train = self.train
        length = self.planned_steps or 10 * int(train.eval_every)
        tenth = -(-length // (10 * train.log_every)) * train.log_every
        return step % (self.eval.every or tenth) == 0

    @property
    def has_a_last_step(self) -> bool:
        """Otherwise `last_step` is only the limit of any run."""
        return bool(self.planned_steps or self.stop.steps or self.stop.tokens)

    @property
    def is_endless(self) -> bool:
        return not (self.has_a_last_step or self.train.epochs or self.train.time)

    def to_json(self) -> dict[str, Any]:
        """Plain values that validate to the same spec."""
        # A default rate that goes by the shape of `model.from` is unknown until its config has been read.
        rates = ("optimizer", "lr"), ("schedule", "min_lr")
        unknown = {part: {key} for part, key in rates if key not in getattr(self, part).model_fields_set}
        values = self.model_dump(mode="json", exclude_none=True, exclude=unknown)
        for section, given in (*self._open_length.items(), *self._open_budget.items()):
            merged = values[section] | deepcopy(given)
            values[section] = {key: value for key, value in merged.items() if value is not None}
        return values
