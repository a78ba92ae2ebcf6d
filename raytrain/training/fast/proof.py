"""Proves a run's fast paths at first use, and chooses among them.

The proof climbs a ladder. Each rung adds one fast path to the last sound rung, and a trial holds it against
the plain path. The service keeps the trials, so that the runs of one shape pay for them once.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import astuple, dataclass, field
from importlib.metadata import PackageNotFoundError, version
from typing import Protocol

import torch

from raytrain.spec import Spec, cost, parse_spec
from raytrain.spec.step_plans import shape_of
from raytrain.training.fast.trials import POLL_SECONDS, Paths, TrialInput, TrialProcess
from raytrain.training.interfaces import Reporter
from raytrain.types.fast_paths import FAST_PATHS, FastPath, PathChoice, ProofTerms, Trial
from raytrain.utils import formatting as fmt
from raytrain.version import __version__

MIN_GAIN = 1.02  # A smaller gain is the clock's noise.
# These three are guesses: the share of a step that compiling saves, and its cost with and without a cache.
COMPILE_SAVES = 0.3
WARM_COMPILE_SECONDS = 10.0
COLD_COMPILE_SECONDS = 60.0
_LIBRARIES = ("torch", "transformers", "triton", "peft")


class ProofStore(Protocol):
    """The trials that the service keeps, as one worker sees them."""

    terms: ProofTerms
    card: str
    driver: str
    room_bytes: int  # of the GPU, for the run's tensors

    def claim(self, key: str) -> list[Trial] | None:
        """The trials so far, or None while another run makes that proof."""

    def note(self, key: str, trial: Trial) -> None: ...


def prove(trial_input: TrialInput, candidates: Paths, proofs: ProofStore, reporter: Reporter) -> PathChoice:
    """The input's plan has the candidates off, unless the run needs one to fit in memory."""
    spec = parse_spec(trial_input.spec)
    plan = trial_input.plan
    key = _key_of(spec, trial_input, proofs)
    known = _claim(key, proofs, reporter)
    is_timed = trial_input.gpu is not None  # On the CPU no timing may count, or a spec's bits would vary.
    is_needed = any(plan.uses(name) for name in candidates)
    if is_timed and not (known or is_needed or cost.repays_a_proof(spec, proofs.terms.steps)):
        reason = "the run is too short to repay a proof"
        return PathChoice([FastPath(name, False, reason) for name in candidates])
    given = plan.without(*candidates).fast_paths

    def run_trial(paths: Paths) -> Trial:
        reporter.doing(f"proving {', '.join(FAST_PATHS[name] for name in paths) or 'the plain path'}")
        trial = process.run(paths)
        # A failure of the plain path may be this run's or this machine's, so it is not held against others.
        if not (paths == given and trial.fault and not trial.too_little_bytes):
            proofs.note(key, trial)
        return trial

    with closing(TrialProcess(trial_input, proofs.terms.hang_seconds, reporter.heartbeat)) as process:
        ladder = Ladder(known, run_trial, trial_input.room_bytes, proofs.terms.steps if is_timed else None)
        best, paths = ladder.climb(given, candidates)
    if best.too_little_bytes and plan.micro_batch_size != 1:
        raise MemoryError(f"no path fits in its proof: {best.fault}")
    if best.fault:  # No rung is sound. The run itself will show whether it can go on as it was planned.
        return PathChoice(
            [FastPath(path.name, plan.uses(path.name), path.reason, path.failed) for path in paths]
        )
    return PathChoice(paths, key, proofs.card, best)


def _key_of(spec: Spec, trial_input: TrialInput, proofs: ProofStore) -> str:
    versions = [__version__, torch.__version__]
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(version(library))
    plain_plan = astuple(trial_input.plan.with_only(()))
    machine = (proofs.card, proofs.driver, trial_input.threads, versions)
    return shape_of(spec, plain_plan, trial_input.packed, machine)


def _claim(key: str, proofs: ProofStore, reporter: Reporter) -> list[Trial]:
    known = proofs.claim(key)
    if known is None:
        reporter.doing("waiting for the proof that a run of its shape makes")
    while known is None:
        time.sleep(POLL_SECONDS)
        reporter.heartbeat()
        known = proofs.claim(key)
    return known


@dataclass(frozen=True)
class Ladder:
    known: Sequence[Trial]
    run_trial: Callable[[Paths], Trial]
    room_bytes: int  # 0 on the CPU
    steps: int | None  # With None no timing counts, and every sound rung is taken.
    _tried: dict[Paths, Trial] = field(default_factory=dict)

    def climb(self, given: Paths, candidates: Paths) -> tuple[Trial, list[FastPath]]:
        """The rung to take, which has a fault only if none is sound, and the verdict on each candidate."""
        plain = self._trial(given)
        if plain.failed:
            reason = f"it has no proof: {plain.fault}"
            return plain, [FastPath(name, False, reason, failed=True) for name in candidates]
        highest_sound = plain
        best = plain
        only_graphed = None
        refused: dict[str, FastPath] = {}
        sound: dict[str, Trial] = {}
        for name in candidates:
            paths = _one_higher(highest_sound, name)
            rival = highest_sound
            if name == "compile" and "cuda_graph" in candidates and self.steps is not None:
                # A graph alone removes the launches, which are most of a small model's step.
                only_graphed = self._trial(_one_higher(highest_sound, "cuda_graph"))
                rival = only_graphed if _is_faster(only_graphed, rival) else rival
            obstacle = self._why_not_try(name, paths, rival)
            if obstacle:
                refused[name] = FastPath(name, False, obstacle)
                continue
            trial = self._trial(paths)
            if trial.fault:
                refused[name] = FastPath(name, False, trial.fault, trial.failed)
                continue
            # A rung that is no faster stays under the next: the fused loss may pay only once it is compiled.
            highest_sound = trial
            sound[name] = trial
            if self.steps is None or _is_faster(trial, best):
                best = trial
        if only_graphed and _is_preferred(only_graphed, best):
            best = only_graphed
            sound["cuda_graph"] = only_graphed
        verdicts = refused | {
            name: FastPath(name, name in best.paths, _reason(trial, plain, best))
            for name, trial in sound.items()
        }
        return best, [verdicts[name] for name in candidates]

    def _known_trial(self, paths: Paths) -> Trial | None:
        """A trial that ran out of memory says nothing about a larger grant."""
        for trial in self.known:
            had_bytes = trial.too_little_bytes
            if trial.paths == paths and (had_bytes is None or self.room_bytes <= 1.1 * had_bytes):
                return trial
        return None

    def _trial(self, paths: Paths) -> Trial:
        if paths not in self._tried:
            self._tried[paths] = self._known_trial(paths) or self.run_trial(paths)
        trial = self._tried[paths]
        if trial.peak_bytes > self.room_bytes > 0:
            fault = f"it needs {fmt.gibibytes(trial.peak_bytes)}, and has {fmt.gibibytes(self.room_bytes)}"
            return Trial(paths, fault, too_little_bytes=self.room_bytes)
        return trial

    def _why_not_try(self, name: str, paths: Paths, below: Trial) -> str | None:
        if name == "sparse_attention" and "compile" not in paths:
            return "it needs compiled code"
        if name == "compile" and self.steps is not None and not below.fault:
            price = WARM_COMPILE_SECONDS if self._known_trial(paths) else COLD_COMPILE_SECONDS
            if COMPILE_SAVES * self.steps * below.step_seconds < price:
                return "the run is too short to repay it"
        return None


def _one_higher(rung: Trial, name: str) -> Paths:
    return tuple(each for each in FAST_PATHS if each in (*rung.paths, name))


def _is_faster(trial: Trial, other: Trial) -> bool:
    if trial.fault:
        return False
    return bool(other.fault) or MIN_GAIN * trial.step_seconds < other.step_seconds


def _is_preferred(trial: Trial, other: Trial) -> bool:
    """Of two rungs that are as fast, the one with fewer paths starts sooner."""
    is_simpler = not trial.fault and set(trial.paths) < set(other.paths)
    return _is_faster(trial, other) or (is_simpler and not _is_faster(other, trial))


def _reason(trial: Trial, plain: Trial, best: Trial) -> str:
    """Why a sound rung's path is taken, or is not."""
    if not set(trial.paths) <= set(best.paths):
        own_ms = 1000 * trial.step_seconds
        best_ms = 1000 * best.step_seconds
        return f"it is no faster: {own_ms:,.1f} ms a step against {best_ms:,.1f}"
    if plain.fault:
        gain = "the run fits in memory only with it"
    else:
        gain = f"{plain.step_seconds / trial.step_seconds:.2f} times the plain speed"
    return f"proved, with gradients within {trial.gradient_error:.1e} of fp32's; {gain}"
