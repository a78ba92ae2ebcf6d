"""The spec that an importer builds, and the parts that both importers build alike."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from pydantic import TypeAdapter

from raytrain.errors import BadInput
from raytrain.importers.config import COUNT, NO_EFFECT, WHOLE, Config, D, T
from raytrain.importers.text import printable
from raytrain.spec.families import FAMILIES
from raytrain.spec.sections.sources import BYTES_PER_TOKEN, PLACEHOLDER, Data
from raytrain.utils.formatting import plural

GPT2_TOKENIZER = "openai-community/gpt2"
MAX_PROFILED_STEPS = 100


@dataclass
class SpecDraft:
    config: Config
    workers: int
    values: dict[str, Any] = field(default_factory=dict)  # by dotted key
    comments: dict[str, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)

    def set(self, key: str, value: Any, comment: str = "") -> None:
        if value is not None:
            self.values[key] = value
            if comment:
                self.comments[key] = printable(comment)

    def carry(self, source: str, kind: TypeAdapter[T], default: D, to: str) -> T | D:
        """`default` is the source trainer's, or None to leave the choice to raytrain."""
        value = self.config.take(source, kind, default, to)
        self.set(to, value)
        return value

    def warn(self, message: str, at: str = "") -> None:
        """The message is also a comment on the key `at`."""
        self.warnings.append(printable(message))
        if at:
            self.comments[at] = printable(message)

    def nested(self) -> dict[str, Any]:
        spec: dict[str, Any] = {}
        for key, value in self.values.items():
            *sections, name = key.split(".")
            mapping = spec
            for section in sections:
                mapping = mapping.setdefault(section, {})
            mapping[name] = value
        return spec

    def require(self, keys: Mapping[str, str], hint: str = "") -> None:
        """Carries the shape and the step count. `keys` has the source's name for each key of the spec."""
        missing = {to: key for to, key in keys.items() if self.carry(key, COUNT, None, to) is None}
        shape = ", ".join(key for to, key in missing.items() if to.startswith("model."))
        lacks = [f"the model's shape ({shape})"] if shape else []
        lacks += [f"the step count ({missing['train.steps']})"] if "train.steps" in missing else []
        if lacks:
            advice = hint or "Add the keys, or also name the file that has them"
            raise BadInput(printable(f"missing from the config: {' and '.join(lacks)}. {advice}"))

    def set_context(self, length_key: str, positions_key: str) -> None:
        family = FAMILIES[self.values["model.family"]]
        to = f"model.config.{family.context_field}"
        positions = self.config.take(positions_key, COUNT, None, f"{to}, if longer than train.seq_len")
        length = self.carry(length_key, COUNT, positions, "train.seq_len")
        if not self.config.has(length_key):
            self.warn(f"{length_key} is not given: the length is {length or 'left to raytrain'}.")
        if positions and length and positions > length:
            self.set(to, positions)

    def judge_window(self, key: str) -> None:
        if self.config.get(key, COUNT, math.inf) < self.values.get("train.seq_len", math.inf):
            self.config.lose(key, "no sliding window: attention sees the whole sequence")
        else:
            self.config.ignore(key, NO_EFFECT)

    def set_padding(self, multiple_key: str, default: int, shards_key: str) -> None:
        """Each tensor-parallel shard of the embedding is padded, so that size changes the model."""
        to = "model.vocab_multiple"
        multiple = self.config.take(multiple_key, COUNT, default, to)
        if self.config.get(shards_key, WHOLE, 1) > 1:
            multiple *= self.config.take(shards_key, WHOLE, 1, to)
        self.set(to, multiple if multiple > 1 else None)

    def set_dropout(self, rates: Mapping[str, float]) -> None:
        """`rates` has every dropout field of the family's config."""
        if len(set(rates.values())) == 1:
            self.set("model.dropout", max(rates.values()) or None)
            return
        for name, rate in rates.items():
            self.set(f"model.config.{name}", rate)

    def set_batch(self, micro_batch: int | None, accumulation: int, replicas: int | None) -> None:
        if micro_batch is None:
            self.warn("The config gives no batch size, so raytrain's default applies.")
            return
        size = micro_batch * accumulation * (replicas or self.workers)
        product = f"micro-batch {micro_batch} x accumulation {accumulation} x data-parallel size"
        self.set("train.batch_size", size, f"{product} {replicas or f'{self.workers} (assumed)'}")
        self.set("train.micro_batch_size", micro_batch)
        if replicas is None:
            self.warn(
                f"The config does not give the data-parallel size: assumed {self.workers}, from --workers. "
                f"The global batch is {size} ({product} {self.workers})."
            )
        else:
            self.warn(
                f"The config's global batch of {size} ({product} {replicas}) is kept, "
                f"on {plural(self.workers, 'worker')} (--workers)."
            )

    def set_evaluation(self, every: int | None, batches: int | None) -> None:
        self.set("train.eval_every", every or None)
        self.set("train.eval_batches", batches or None)
        sizes = (self.values.get(f"train.{key}", 0) for key in ("eval_batches", "batch_size", "seq_len"))
        needed = BYTES_PER_TOKEN * math.prod(sizes)
        if needed > Data.model_fields["validation_bytes"].default:
            self.set("data.validation_bytes", needed, "room for train.eval_batches")

    def set_tokenizer(self, name: str | None) -> None:
        if name is None:
            self.set("data.tokenizer", PLACEHOLDER)
            self.warn(
                f"{PLACEHOLDER}: set data.tokenizer. The config names none that raytrain can load.",
                at="data.tokenizer",
            )
        else:
            self.set("data.tokenizer", GPT2_TOKENIZER if name == "gpt2" else name)

    def set_tensorboard(self, key: str, folder: str | None) -> None:
        if folder:
            self.set("logging.tensorboard", True, f"in the run's own folder; {key} was {folder}")

    def set_profile(self, start: int, steps: int) -> None:
        self.set("logging.profile.start", start)
        self.set("logging.profile.steps", min(max(steps, 1), MAX_PROFILED_STEPS))
