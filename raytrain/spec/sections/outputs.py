"""The sections about what a run leaves behind, and when it ends early."""

from typing import Annotated, Literal

from pydantic import Field

from raytrain.spec.traits import Affects, Names
from raytrain.spec.values import (
    All,
    AnyCase,
    Count,
    Duration,
    Interval,
    Name,
    PlainText,
    Section,
    Text,
    Whole,
    expect,
)
from raytrain.utils.hub import REPO_PATTERN

MAX_EXTRA_CHECKPOINTS = 10_000
USUAL_KEEP = 2


class Checkpoint(Section):
    every: Annotated[Interval, Affects.EXECUTION] = "auto"
    """Steps between checkpoints. The last is always saved. `auto`: by time, unless `keep` is raised."""
    keep: Annotated[Count | All, expect('a whole number above 0, or "all"'), Affects.EXECUTION] = USUAL_KEEP
    """How many of the newest are kept, or `all`."""
    at: Annotated[list[Whole], Affects.EXECUTION] = Field(
        default_factory=list, max_length=MAX_EXTRA_CHECKPOINTS
    )
    """Steps whose checkpoints are kept for good. 0 is the model before any training."""
    best: Annotated[bool, Affects.EXECUTION] = True
    """Also keep the checkpoint with the lowest validation loss."""
    start: Annotated[Text | None, Names.RUN] = Field(default=None, alias="from")
    """Go on from another run's checkpoint, with its optimizer and step: `RUN`, `RUN@STEP` or `RUN@best`."""

    @property
    def goes_by_time(self) -> bool:
        """Whoever keeps more means to use them, so those are made at each validation, and not by a clock."""
        return self.every == "auto" and self.keep != "all" and self.keep <= USUAL_KEEP


class Stop(Section):
    file: Annotated[Text | None, Names.KILL_SWITCH, Affects.NOTHING] = None
    """A kill switch: the run stops once this file exists on the service's machine."""
    time: Duration | None = None
    """The most time on workers, in seconds or as `90m`, `12h` or `2d`."""
    steps: Count | None = None
    """The run stops after this step. Unlike `train.steps`, it leaves the schedule as it is."""
    tokens: Count | None = None
    """The same in tokens, rounded up to whole steps."""


class Wandb(Section):
    project: Name = "raytrain"
    """The project that the run goes to."""
    entity: Name | None = None
    """Its user or team. Default: that of the key."""
    group: Name | None = None
    """The group that the run joins there."""


class Profile(Section):
    start: Count = 5
    """The first step that is traced."""
    steps: Annotated[Count, Field(le=100)] = 3
    """How many are traced."""


class Logging(Section):
    tensorboard: Annotated[bool | Text, expect("true, false or a folder"), Names.OUTPUT] = False
    """`true` writes event files into the run's own folder; a path, into `PATH/RUN_ID` on the service."""
    wandb: Wandb | None = None
    """Send each record to Weights & Biases. It needs the extra `wandb`."""
    profile: Profile | None = None
    """Trace some steps with torch's profiler, for Perfetto or `chrome://tracing`."""


Repo = Annotated[str, Field(pattern=REPO_PATTERN), expect("the name of a repository, such as user/my-model")]
Modules = Annotated[list[PlainText], Field(max_length=1000)]


class Publish(Section):
    repo: Annotated[Repo, Names.NOTHING]
    """Where on the Hub the model goes once the run is over."""
    private: bool = True
    """Only you can see it. `false` makes it public."""
    gguf: Annotated[Literal["f16", "q8_0"], AnyCase] | None = None
    """Add a GGUF file, in `f16` or `q8_0`."""
    include: Modules | None = None
    """Files of your own code to add to those that its functions import, such as `[blocks/moe.py]`."""
