"""Which fast paths a run takes, going by their trials. Each rung adds one path to the last sound rung."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from raytrain.types.fast_paths import FAST_PATHS, FastPath, Trial
from raytrain.utils import formatting as fmt

MIN_GAIN = 1.02  # less is the clock's noise
# Guesses: the share of a step that compiling saves, and its cost with and without code on disk.
COMPILE_SAVES, WARM_COMPILE_SECONDS, COLD_COMPILE_SECONDS = 0.3, 10.0, 60.0
Paths = tuple[str, ...]


@dataclass(frozen=True)
class Ladder:
    """Without `steps` no timing counts, and every sound rung is taken."""

    known: Sequence[Trial]
    try_out: Callable[[Paths], Trial]
    room_bytes: int  # 0 on the CPU
    steps: int | None

    def climb(self, given: Paths, candidates: Paths) -> tuple[Trial, list[FastPath]]:
        """The rung to take. It has a fault only if no rung is sound."""
        plain = top = best = self._trial(given)
        if plain.failed:
            return plain, [
                FastPath(name, False, f"it has no proof: {plain.fault}", True) for name in candidates
            ]
        refused, sound = dict[str, FastPath](), dict[str, Trial]()
        for name in candidates:
            paths = tuple(each for each in FAST_PATHS if each in (*top.paths, name))
            if obstacle := self._why_not_try(name, paths, top):
                refused[name] = FastPath(name, False, obstacle)
                continue
            if (trial := self._trial(paths)).fault:
                refused[name] = FastPath(name, False, str(trial.fault), trial.failed)
                continue
            # A rung that is no faster stays under the next: the fused loss may pay only once it is compiled.
            top = sound[name] = trial
            if best.fault or self.steps is None or MIN_GAIN * trial.step_seconds < best.step_seconds:
                best = trial
        return best, [
            refused.get(name) or FastPath(name, name in best.paths, self._finding(sound[name], plain, best))
            for name in candidates
        ]

    def _known(self, paths: Paths) -> Trial | None:
        """One that ran out of memory says nothing of a larger grant."""
        for trial in self.known:
            had = trial.too_little_bytes
            if trial.paths == paths and (had is None or self.room_bytes <= 1.1 * had):
                return trial
        return None

    def _trial(self, paths: Paths) -> Trial:
        trial = self._known(paths) or self.try_out(paths)
        if trial.peak_bytes > self.room_bytes > 0:
            fault = f"it needs {fmt.gibibytes(trial.peak_bytes)}, and has {fmt.gibibytes(self.room_bytes)}"
            return Trial(paths, fault, self.room_bytes)
        return trial

    def _why_not_try(self, name: str, paths: Paths, below: Trial) -> str | None:
        if name == "sparse_attention" and "compile" not in paths:
            return "it needs compiled code"
        if name == "compile" and self.steps is not None and not below.fault:
            price = WARM_COMPILE_SECONDS if self._known(paths) else COLD_COMPILE_SECONDS
            if COMPILE_SAVES * self.steps * below.step_seconds < price:
                return "the run is too short to repay it"
        return None

    def _finding(self, trial: Trial, plain: Trial, best: Trial) -> str:
        if len(trial.paths) > len(best.paths):
            its, theirs = 1000 * trial.step_seconds, 1000 * best.step_seconds
            return f"it is no faster: {its:,.1f} ms a step against {theirs:,.1f}"
        speed = (
            "only so does the run fit"
            if plain.fault
            else f"{plain.step_seconds / trial.step_seconds:.2f} times the plain speed"
        )
        return f"proved, with gradients within {trial.gradient_error:.1e} of fp32's; {speed}"
