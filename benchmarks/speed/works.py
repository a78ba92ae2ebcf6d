"""What is trained. Both sides get all of their settings from here."""

from dataclasses import dataclass
from typing import Any

LR = 1e-3
BETAS = (0.9, 0.95)
EPS = 1e-8
WEIGHT_DECAY = 0.1
CLIP = 1.0
SEED = 0
LOG_EVERY = 10  # the steps before the first log are not timed, nor are those after the last but one


@dataclass(frozen=True)
class Work:
    layers: int
    hidden: int
    heads: int
    ffn: int
    vocab: int
    batch_size: int
    seq_len: int
    steps: int
    on_gpu: bool = True
    bf16: bool = True
    cores: int | None = None  # all, unless given

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def flops_per_token(self) -> int:
        weights = self.layers * self.hidden * (4 * self.hidden + 3 * self.ffn) + self.vocab * self.hidden
        return 6 * weights + 12 * self.layers * self.hidden * self.seq_len

    def config(self) -> dict[str, Any]:
        return {
            "num_hidden_layers": self.layers,
            "hidden_size": self.hidden,
            "num_attention_heads": self.heads,
            "intermediate_size": self.ffn,
            "vocab_size": self.vocab,
            "max_position_embeddings": self.seq_len,
            "tie_word_embeddings": True,
            "use_cache": False,
        }

    def spec(self) -> dict[str, Any]:
        """With no setting for speed, and a constant rate. A CPU's few steps get a checkpoint half way."""
        shape = {key: getattr(self, key) for key in ("layers", "hidden", "heads", "ffn", "vocab")}
        train = {key: getattr(self, key) for key in ("steps", "batch_size", "seq_len")}
        return {
            "model": shape | {"config": {"initializer_range": 0.02}},
            "data": {"sources": [{"builtin": "python-stdlib"}], "validation": 0},
            "train": train
            | {"log_every": LOG_EVERY, "seed": SEED, "precision": "auto" if self.bf16 else "fp32"},
            "optimizer": {
                "name": "adamw",
                "lr": LR,
                "betas": BETAS,
                "eps": EPS,
                "weight_decay": WEIGHT_DECAY,
                "clip": CLIP,
            },
            "schedule": {"warmup": 0, "min_lr": LR},
            "checkpoint": {} if self.on_gpu else {"every": self.steps // 2},
            "resources": {"gpu": "auto" if self.on_gpu else 0, "cpus": self.cores or "auto"},
        }


WORKS = {
    "cpu": Work(4, 128, 4, 384, 4096, batch_size=16, seq_len=256, steps=100, on_gpu=False),
    "cpu-fp32": Work(4, 128, 4, 384, 4096, batch_size=16, seq_len=256, steps=60, on_gpu=False, bf16=False),
    "one-core": Work(4, 128, 4, 384, 4096, batch_size=16, seq_len=256, steps=60, on_gpu=False, cores=1),
    "nano": Work(4, 128, 4, 384, 4096, batch_size=32, seq_len=256, steps=600),
    "micro": Work(6, 384, 6, 1024, 8192, batch_size=32, seq_len=512, steps=300),
    "vocabulary": Work(6, 128, 4, 384, 50304, batch_size=16, seq_len=1024, steps=300),
    "small": Work(12, 768, 12, 2048, 32000, batch_size=16, seq_len=1024, steps=80),
}


@dataclass(frozen=True)
class Result:
    tokens_per_second: float
    loss: float  # of the last step
    peak_bytes: int | None = None  # reserved on a GPU, or resident on the CPU


def speed_of(work: Work, logged_at: dict[int, float]) -> float:
    first = LOG_EVERY
    last = work.steps - LOG_EVERY
    return (last - first) * work.tokens_per_step / (logged_at[last] - logged_at[first]) if last > first else 0
