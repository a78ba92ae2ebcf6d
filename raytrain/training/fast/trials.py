"""A trial holds one combination of fast paths against an fp32 reference, and times it.

Trials run in a child process, so that a crash or a hang costs the run nothing.
"""

import ctypes
import math
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.spec import Spec, parse_spec
from raytrain.training import cuda_errors, devices
from raytrain.training.building import build_learner
from raytrain.training.models.custom_code import import_functions
from raytrain.training.models.patching import libraries_restored
from raytrain.training.process_group import ProcessGroup
from raytrain.training.step import Learner
from raytrain.types.fast_paths import StepPlan, Trial
from raytrain.utils.formatting import first_words

SAMPLED_VALUES = 2**15  # of each weight's gradient, so that the check takes little of the run's memory
# A fast path may be off by a multiple of the plain path's own error, and by a share of the value besides.
ERROR_MULTIPLE = 3.0
EXACT_TOLERANCE = 1e-4  # in fp32
ROUNDED_TOLERANCE = 4e-3  # in 16 bits or TF32
LEARNING_STEPS = 3
TIMED_SECONDS = 0.2
TIMED_ROUNDS = 3
POLL_SECONDS = 0.25
SLOW_SECONDS = 900.0  # Starting and compiling get at least this long.
_PR_SET_PDEATHSIG = 1
Paths = tuple[str, ...]


@dataclass(frozen=True)
class TrialInput:
    """A run, as far as its trials need it."""

    spec: dict[str, Any]
    plan: StepPlan  # Each trial replaces its fast paths.
    batch: NDArray[Any]  # one worker's
    eos_id: int | None = None
    packed: bool = False
    weights: Path | None = None
    gpu: int | None = None
    threads: int = 1
    room_bytes: int = 0
    teacher: Path | None = None


class _StepResult(NamedTuple):
    loss: float
    grad_norm: float
    gradients: dict[str, Tensor]


class _Reference(NamedTuple):
    exact: _StepResult  # in fp32
    plain: _StepResult  # in the run's precision, which shows how large a sound path's error is


class TrialRunner:
    def __init__(self, trial_input: TrialInput) -> None:
        self._input = trial_input
        self._spec = _comparable(parse_spec(trial_input.spec))
        self._device = devices.claim_device(
            trial_input.gpu, trial_input.threads, self._spec.train.deterministic
        )
        devices.use_own_stream(self._device)
        # Two micro-batches show all that more would, if the second has the size of the batch's last.
        size = trial_input.plan.micro_batch_size
        last_size = len(trial_input.batch) % size or size
        self._batch = trial_input.batch[: size + last_size]
        self._spec.train.batch_size = len(self._batch)
        self._spec.resources.workers = 1
        import_functions(self._spec)
        self._reference: _Reference | None = None
        self._first_improvement: float | None = None

    def run(self, paths: Paths) -> Trial:
        if not self._reference:
            with self._one_model():
                exact = self._plain_step(exact=True)
            with self._one_model():
                self._reference = _Reference(exact, self._plain_step(exact=False))
        with self._one_model():
            return self._trial(paths, self._reference)

    def _one_model(self) -> AbstractContextManager[None]:
        model = self._spec.model
        return libraries_restored(model.family) if model.is_own else nullcontext()

    def _trial(self, paths: Paths, reference: _Reference) -> Trial:
        devices.release_memory()
        devices.forget_peak(self._device)
        plan = self._input.plan.with_only(paths)
        learner = self._learner(self._spec, plan)
        probe = _GradientProbe(learner)
        if plan.uses("compile"):
            learner.compile(self._batch)
        if plan.uses("cuda_graph"):
            # It is captured with other ids, so that a replay which keeps them is found out.
            learner.capture(self._batch[:, ::-1].copy())
        elif plan.uses("compile"):
            learner.validate_compiled(self._batch)
        result = probe.result(learner.step(1, self._batch, 0.0, logged=True))
        fault = self._why_it_differs(result, reference) or self._why_it_does_not_learn(learner)
        if fault:
            return Trial(paths, fault)
        return Trial(
            paths,
            step_seconds=self._step_seconds(learner) * len(self._input.batch) / len(self._batch),
            peak_bytes=devices.peak_gpu_bytes(self._device),
            gradient_error=_gradient_error(result, reference.exact),
        )

    def _learner(self, spec: Spec, plan: StepPlan) -> Learner:
        given = self._input
        learner = build_learner(
            spec,
            given.eos_id,
            self._device,
            ProcessGroup(),
            given.weights,
            given.packed,
            plan=plan,
            teacher=given.teacher,
        )
        for layer in learner.model.modules():
            if isinstance(layer, torch.nn.Dropout):  # A patch may have added it.
                layer.p = 0.0
        # A matrix of zeros, as LoRA starts with, would make the gradients before it zero and hide errors.
        noise = torch.Generator().manual_seed(0)
        for weight in learner.optimizer.trained.values():
            if weight.ndim > 1 and not weight.any():
                weight.data.copy_(0.02 * torch.randn(weight.shape, generator=noise))
        return learner

    def _plain_step(self, *, exact: bool) -> _StepResult:
        """In little memory and with no update, since the plain path may not fit where a fast one does."""
        spec = self._spec.model_copy(deep=True)
        plan = StepPlan(
            self._input.plan.precision,
            micro_batch_size=max(1, self._input.plan.micro_batch_size // 4),
            activation_checkpointing=True,
        )
        if exact:
            plan = replace(plan, precision="fp32")
            spec.train.deterministic = True  # This rules TF32 out.
        learner = self._learner(spec, plan)
        probe = _GradientProbe(learner, updates=False)
        result = probe.result(learner.step(1, self._batch, 0.0))
        if not math.isfinite(result.loss + result.grad_norm):
            raise ArithmeticError("the plain path's gradient is not finite")
        return result

    def _why_it_differs(self, result: _StepResult, reference: _Reference) -> str | None:
        exact, plain = reference
        has_tf32 = self._device.type != "cpu" and not self._spec.train.deterministic
        is_exact = self._input.plan.precision == "fp32" and not has_tf32
        tolerance = EXACT_TOLERANCE if is_exact else ROUNDED_TOLERANCE
        if result.gradients.keys() != exact.gradients.keys():
            return f"it gives no gradient for {min(exact.gradients.keys() ^ result.gradients.keys())}"
        whole_length = _length(exact)
        for name, wanted in exact.gradients.items():
            error = float((result.gradients[name] - wanted).norm())
            plain_error = float((plain.gradients[name] - wanted).norm())
            length = float(wanted.norm()) + 1e-3 * whole_length  # Some gradients are 0 but for rounding.
            if not error <= ERROR_MULTIPLE * plain_error + tolerance * length:  # A NaN fails it too.
                return (
                    f"its gradient of {name} is off by {error / length:.2g} of its length, "
                    f"and the plain path's by {plain_error / length:.2g}"
                )
        for name, share in (("loss", tolerance / 4), ("grad_norm", 2 * tolerance)):
            value = getattr(result, name)
            wanted_value = getattr(exact, name)
            plain_error = abs(getattr(plain, name) - wanted_value)
            if not abs(value - wanted_value) <= ERROR_MULTIPLE * plain_error + share * wanted_value:
                return f"its {name} is {value:.5g}, and that of fp32 {wanted_value:.5g}"
        return None

    def _why_it_does_not_learn(self, learner: Learner) -> str | None:
        """A few steps must lower the loss as the first trial's did. This tries its validation too."""
        before = learner.summed_loss(self._batch, lambda: None)
        for step in range(LEARNING_STEPS):
            learner.step(2 + step, self._batch, min(1e-4, self._spec.optimizer.lr))
        improvement = 1 - learner.summed_loss(self._batch, lambda: None) / (before or 1)
        if self._first_improvement is None:
            self._first_improvement = improvement
        expected = self._first_improvement
        if abs(improvement - expected) <= abs(expected) / 2 + 5e-4:
            return None
        return f"its steps lower the loss by {improvement:.2%}, and the plain path's by {expected:.2%}"

    def _step_seconds(self, learner: Learner) -> float:
        """The best of a few rounds, since a neighbour on the GPU can only slow one down."""

        def time_of_a_step(steps: int) -> float:
            began = time.perf_counter()
            for step in range(steps):
                loss_and_norm = learner.step(step, self._batch, 0.0)
            loss_and_norm.tolist()  # This waits for the device.
            return (time.perf_counter() - began) / steps

        steps = math.ceil(TIMED_SECONDS / time_of_a_step(1))
        return min(time_of_a_step(steps) for _ in range(TIMED_ROUNDS))


class _GradientProbe:
    """Samples the gradients where the optimizer gets them, so that a CUDA graph samples them too."""

    def __init__(self, learner: Learner, updates: bool = True) -> None:
        self._optimizer = learner.optimizer
        self._sampled: dict[str, Tensor] = {}
        update = learner.optimizer.step

        def sample_and_update(skip: Tensor) -> None:
            for name, weight in self._optimizer.trained.items():
                if weight.grad is not None:
                    stride = (weight.numel() // SAMPLED_VALUES) | 1  # An odd one reaches every column.
                    self._sampled[name] = weight.grad.flatten()[::stride].clone()
            if updates:
                update(skip)

        self._optimizer.step = sample_and_update  # type: ignore[method-assign]

    def result(self, loss_and_norm: Tensor) -> _StepResult:
        """It also takes the probe off."""
        del self._optimizer.step
        loss, grad_norm = loss_and_norm.tolist()
        gradients = {name: sample.to("cpu", copy=True) for name, sample in self._sampled.items()}
        return _StepResult(loss, grad_norm, gradients)


def _length(result: _StepResult) -> float:
    return math.hypot(*(gradient.norm() for gradient in result.gradients.values()))


def _gradient_error(result: _StepResult, exact: _StepResult) -> float:
    errors = [float((result.gradients[name] - wanted).norm()) for name, wanted in exact.gradients.items()]
    return math.hypot(*errors) / (_length(exact) or 1)


def _comparable(spec: Spec) -> Spec:
    """Turns dropout off, since compiled code draws other random numbers.

    It also turns clipping off and caps the loss scale: both would hide errors in the gradient.
    """
    model = spec.model
    model.dropout = 0.0
    model.config |= dict.fromkeys(model.kind.dropout_fields, 0.0)
    if model.lora:
        model.lora.dropout = 0.0
    if spec.optimizer.clip:
        spec.optimizer.clip = 1e30  # Its kernels still run, and so count in the trial's time.
    if spec.train.loss_scale:
        spec.train.loss_scale.initial = min(1024, spec.train.loss_scale.initial)
    return spec


class TrialProcess:
    """The parent's side. The child starts when a trial needs it, and anew after one that went wrong."""

    def __init__(self, trial_input: TrialInput, hang_seconds: float, heartbeat: Callable[[], None]) -> None:
        self._input = trial_input
        self._hang_seconds = hang_seconds
        self._heartbeat = heartbeat
        self._process: subprocess.Popen[bytes] | None = None
        self._longest_seconds = 0.0

    def run(self, paths: Paths) -> Trial:
        is_slow = self._process is None or "compile" in paths
        limit = max(self._hang_seconds, SLOW_SECONDS if is_slow else 3 * self._longest_seconds)
        began = time.monotonic()
        try:
            if not self._process:
                self._start()
            self._connection.send(paths)
            while not self._connection.poll(POLL_SECONDS):
                self._heartbeat()
                if time.monotonic() > began + limit:
                    self.close()
                    return Trial(paths, f"it hung: no answer for {limit:,.0f} s")
            trial, is_still_usable = self._connection.recv()
        except (EOFError, BrokenPipeError, ConnectionResetError):
            code = self._process.wait() if self._process else 0
            self.close()
            cause = signal.strsignal(-code) if code < 0 else f"exit code {code}"
            return Trial(paths, f"it crashed: {cause}")
        self._longest_seconds = max(self._longest_seconds, time.monotonic() - began)
        if not is_still_usable:
            self.close()
        assert isinstance(trial, Trial)
        return trial

    def _start(self) -> None:
        self._connection, childs_end = Pipe()
        with childs_end:
            code = "from raytrain.training.fast.trials import main; main()"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, str(childs_end.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[childs_end.fileno()],
                process_group=0,  # Its compilers are then killed with it.
            )
        self._connection.send(self._input)

    def close(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()
        self._process = None


def main() -> None:
    """The child's side. It ends after any error, which may have spoilt its CUDA context."""
    if sys.platform == "linux":  # A worker is ended with SIGKILL, and its child must not keep the GPU then.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    connection: Connection = Connection(int(sys.argv[1]))
    trial_input: TrialInput = connection.recv()
    device = torch.device("cpu") if trial_input.gpu is None else torch.device("cuda", trial_input.gpu)
    room_bytes = trial_input.room_bytes
    runner = None
    while True:
        paths = connection.recv()
        try:
            runner = runner or TrialRunner(trial_input)
            with devices.memory_cap(device, room_bytes) if room_bytes else nullcontext():
                connection.send((runner.run(paths), True))
        except Exception as error:
            if cuda_errors.is_out_of_memory(error):
                trial = Trial(paths, "it ran out of memory", too_little_bytes=room_bytes)
            else:
                trial = Trial(paths, f"it failed with {type(error).__name__}: {first_words(error, 300)}")
            connection.send((trial, False))
            return
