"""The `optimizer` and `schedule` sections."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from raytrain.spec.sections.factories import Buildable
from raytrain.spec.traits import Affects
from raytrain.spec.values import (
    AnyCase,
    Conflict,
    Number,
    Section,
    Share,
    Stretch,
    derived,
    expect,
)

WSD_DECAY_SHARE = 0.1
SCALES = ("matrix_lr_scale", "embedding_lr_scale", "head_lr_scale")
Scale = Annotated[Number, Field(ge=1e-6, le=1e6), expect("a multiple from 1e-6 to 1e6")]


@dataclass(frozen=True)
class Algorithm:
    target: str  # a torch optimizer, as MODULE:CLASS. It is given groups of weights, each with its decay
    arguments: Callable[["Optimizer", str], dict[str, Any]]  # from the section and `train.precision`
    moments: int  # the values that it keeps for each weight
    scratch: int = 0  # further ones, that it holds during a step
    takes: Literal["all", "matrices", "head"] = "all"  # the matrices are the blocks'. AdamW takes the rest
    reads_found_inf: bool = False  # it skips a bad step by itself, so that the host need not wait to know


ALGORITHMS = {
    "adamw": Algorithm(
        "torch.optim:AdamW",
        lambda settings, _: {"betas": settings.betas, "eps": settings.eps, "fused": True},
        moments=2,
        reads_found_inf=True,
    ),
    "muon": Algorithm(
        "raytrain.training.optim.muon:Muon",
        lambda settings, precision: {"momentum": settings.momentum, "bf16": precision == "bf16"},
        moments=1,
        scratch=2,
        takes="matrices",
        reads_found_inf=True,
    ),
}
HEAD_MUON = Algorithm(
    "raytrain.training.optim.muon:HeadMuon",
    lambda settings, _: {"eps": settings.eps},
    moments=1,
    scratch=1,
    takes="head",
    reads_found_inf=True,
)
if TYPE_CHECKING:
    AlgorithmName = str
else:
    AlgorithmName = Literal[tuple(ALGORITHMS)]


class Optimizer(Buildable):
    name: Annotated[AlgorithmName, AnyCase, Affects.WEIGHTS] = "adamw"
    """`adamw`, or `muon` for the blocks' matrices. Default: `muon` in `tuned` and for `nano`'s shape."""
    muon_head: Annotated[bool | None, Affects.WEIGHTS] = None
    """Muon takes a head that is not tied to the embedding, too. Default: with Muon in `tuned`."""
    lr: Number = derived()
    """The peak rate. Default: the recipe's. In `classic` it is the preset's, or 1e-2 for `nano` with Muon."""
    matrix_lr_scale: Scale | None = None
    """The blocks' matrices take this multiple of the rate. Their decay stays. Default: 1, or the recipe's."""
    embedding_lr_scale: Scale | None = None
    """The same for the embedding."""
    head_lr_scale: Scale | None = None
    """The same for a head that is not tied to the embedding."""
    betas: Annotated[tuple[Share, Share], expect("two numbers from 0 to below 1")] = (0.9, 0.95)
    """Adam's decay rates."""
    eps: Number = 1e-8
    """Adam's epsilon."""
    momentum: Share = 0.95
    """Muon's momentum in the blocks."""
    weight_decay: Number = 0.1
    """Applied to matrices, not to norms and biases."""
    clip: Number = 1.0
    """The largest gradient norm; 0 turns clipping off."""
    shard: bool = False
    """Each worker keeps only its part of the optimizer's state (ZeRO-1)."""

    @property
    def algorithms(self) -> list[Algorithm]:
        """Each takes what it can of the weights that the earlier ones left."""
        return [*([HEAD_MUON] if self.muon_head else []), ALGORITHMS[self.name], ALGORITHMS["adamw"]]


class Schedule(Section):
    kind: Annotated[Literal["cosine", "linear", "constant", "wsd"], AnyCase] = "cosine"
    """`cosine`, `linear`, `constant`, or `wsd`, which holds the rate and decays at the end."""
    warmup: Stretch = derived()
    """Steps, or a share of the run, over which the rate rises from 0. Default: a third of the run up to
    200, or a tenth up to 1,000 if that is more."""
    min_lr: Number = derived()
    """The rate once the decay is over. Default: a tenth of the peak."""
    decay: Annotated[Literal["linear", "1-sqrt", "cosine"], AnyCase] | None = None
    """The form of `wsd`'s decay: `linear`, `1-sqrt` or `cosine`. Default: `linear`."""
    decay_start: Stretch | None = None
    """The step, or the share of the run, at which the decay begins. Default: the warm-up's end; for `wsd`,
    so that it ends with the run."""
    decay_steps: Stretch | None = None
    """Its length in steps, or as a share of the run. Default: the rest of the run; for `wsd`, a tenth."""
    decay_to: Number | None = None
    """The rate that the decay aims at, if that is below `min_lr`, where it stops."""

    def check_kind(self) -> None:
        """Once the recipe has chosen one."""
        if self.decay and self.kind != "wsd":
            raise Conflict(("schedule", "decay"), "only the kind wsd takes this")
        for key in ("decay_start", "decay_steps", "decay_to") if self.kind == "constant" else ():
            if getattr(self, key) is not None:
                raise Conflict(("schedule", key), "a constant rate has no decay")

    def decay_window(self, total_steps: int) -> tuple[int, int]:
        """The steps done when the decay begins, and its length."""
        start, length = (
            None if each is None else in_steps(each, total_steps)
            for each in (self.decay_start, self.decay_steps)
        )
        warmup = in_steps(self.warmup, total_steps)
        if start is None and self.kind == "wsd":
            length = round(WSD_DECAY_SHARE * total_steps) if length is None else length
            start = max(warmup, total_steps - length)
            return start, min(length, total_steps - start)
        start = warmup if start is None else start
        return start, total_steps - start if length is None else length


def in_steps(stretch: float, total_steps: int) -> int:
    return stretch if isinstance(stretch, int) else round(stretch * total_steps)
