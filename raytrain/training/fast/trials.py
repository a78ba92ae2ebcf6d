"""The child process of a proof: it holds one rung after another against an fp32 reference, and times it."""

import ctypes
import math
import signal
import sys
import time
from contextlib import nullcontext
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from raytrain.spec import Spec, cost, parse_spec
from raytrain.training import cuda_errors, devices
from raytrain.training.building import build_learner
from raytrain.training.process_group import ProcessGroup
from raytrain.training.step import Learner
from raytrain.types.fast_paths import FAST_PATHS, Trial

SAMPLED = 2**15  # values of each weight's gradient, so that the check takes little of the run's memory
SLACK = 3.0  # times the plain path's own error
FLOORS = {"exact": 1e-4, "rounded": 4e-3}  # of the error that is allowed, as a share of the value
LEARNING_STEPS, TIMED_SECONDS, TIMED_ROUNDS = 3, 0.2, 3
_PR_SET_PDEATHSIG = 1


@dataclass(frozen=True)
class TrialInput:
    """A run, as far as its trials need it."""

    spec: dict[str, Any]  # with every `auto` resolved
    batch: NDArray[Any]  # one worker's
    eos_id: int | None
    packed: bool
    weights: Path | None
    gpu: int | None
    threads: int
    room_bytes: int


@dataclass(frozen=True)
class _Findings:
    loss: float
    grad_norm: float
    gradients: dict[str, Tensor]


class _Rig:
    def __init__(self, subject: TrialInput) -> None:
        self._subject, self._spec = subject, _repeatable(parse_spec(subject.spec))
        self._device = devices.claim_device(subject.gpu, subject.threads, self._spec.train.deterministic)
        devices.use_own_stream(self._device)
        # Two passes show all that more would, the last one's shape included.
        rows, micro = len(subject.batch), cost.micro_batch_size(self._spec, cost.CPU_ACTIVATION_BYTES)
        self._batch = subject.batch[: min(rows, micro + (rows % micro or micro))]
        self._spec.train.batch_size, self._spec.resources.workers = len(self._batch), 1
        self._micro = micro
        self._yardstick: tuple[_Findings, _Findings] | None = None
        self._first_fall: float | None = None

    def run(self, paths: tuple[str, ...]) -> Trial:
        self._yardstick = self._yardstick or (self._plain(exact=True), self._plain(exact=False))
        devices.release_memory()
        devices.forget_peak(self._device)
        learner = self._learner(self._spec, paths)
        probe = _Probe(learner)
        if "compile" in paths:
            learner.compile(self._batch)
        if "cuda_graph" in paths:  # with other ids, which a replay must not keep
            learner.capture(self._batch[:, ::-1].copy())
        found = probe.findings(learner.step(1, self._batch, 0.0, logged=True))
        fault, error = self._compare(found, *self._yardstick)
        if fault := fault or self._why_it_does_not_learn(learner):
            return Trial(paths, fault)
        seconds = self._step_seconds(learner) * len(self._subject.batch) / len(self._batch)
        return Trial(paths, None, None, seconds, devices.peak_gpu_bytes(self._device), error)

    def _learner(self, spec: Spec, paths: tuple[str, ...]) -> Learner:
        spec, subject = spec.model_copy(deep=True), self._subject
        for name in FAST_PATHS:
            setattr(spec.train, name, name in paths)
        learner = build_learner(
            spec, subject.eos_id, self._device, ProcessGroup(), subject.weights, subject.packed
        )
        noise = torch.Generator().manual_seed(0)
        for weight in learner.optimizer.trained.values():
            if weight.ndim > 1 and not weight.any():  # as LoRA's are: it would hide the gradients before it
                weight.data.copy_(0.02 * torch.randn(weight.shape, generator=noise))
        return learner

    def _plain(self, *, exact: bool) -> _Findings:
        """In little memory and with no update, since the plain path may not fit where a fast one does."""
        spec = self._spec.model_copy(deep=True)
        spec.train.activation_checkpointing, spec.train.micro_batch_size = True, max(1, self._micro // 4)
        if exact:
            spec.train.precision, spec.train.deterministic = "fp32", True
        learner = self._learner(spec, ())
        found = _Probe(learner, updates=False).findings(learner.step(1, self._batch, 0.0))
        if not math.isfinite(found.loss + found.grad_norm):
            raise ArithmeticError("the plain path's gradient is not finite")
        return found

    def _compare(self, found: _Findings, exact: _Findings, plain: _Findings) -> tuple[str | None, float]:
        train = self._spec.train
        is_exact = train.precision == "fp32" and (train.deterministic or self._device.type == "cpu")
        floor = FLOORS["exact" if is_exact else "rounded"]
        if found.gradients.keys() != exact.gradients.keys():
            return f"it gives no gradient for {min(exact.gradients.keys() ^ found.gradients.keys())}", 1.0
        whole, errors = math.hypot(*(each.norm() for each in exact.gradients.values())), []
        for name, wanted in exact.gradients.items():
            error, usual = (float((each.gradients[name] - wanted).norm()) for each in (found, plain))
            length = float(wanted.norm()) + 1e-3 * whole  # some gradients are 0 but for rounding
            errors.append(error)
            if not error <= SLACK * usual + floor * length:
                off = f"{error / length:.2g} of its length, and the plain path's by {usual / length:.2g}"
                return f"its gradient of {name} is off by {off}", 1.0
        for name, share in (("loss", floor / 4), ("grad_norm", 2 * floor)):
            ours, wanted, usual = (getattr(each, name) for each in (found, exact, plain))
            if not abs(ours - wanted) <= SLACK * abs(usual - wanted) + share * wanted:
                return f"its {name} is {ours:.5g}, and that of fp32 {wanted:.5g}", 1.0
        return None, math.hypot(*errors) / (whole or 1)

    def _why_it_does_not_learn(self, learner: Learner) -> str | None:
        """Steps must reach the weights as those of the first rung do. This is its validation too."""
        before = learner.summed_loss(self._batch, lambda: None)
        for step in range(LEARNING_STEPS):
            learner.step(2 + step, self._batch, min(1e-4, self._spec.optimizer.lr))
        fall = 1 - learner.summed_loss(self._batch, lambda: None) / (before or 1)
        usual = self._first_fall = fall if self._first_fall is None else self._first_fall
        if abs(fall - usual) <= abs(usual) / 2 + 5e-4:
            return None
        return f"its steps lower the loss by {fall:.2%}, and the plain path's by {usual:.2%}"

    def _step_seconds(self, learner: Learner) -> float:
        """The best of a few rounds, since a neighbour can only slow one down."""

        def timed(steps: int) -> float:
            began = time.perf_counter()
            for step in range(steps):
                numbers = learner.step(step, self._batch, 0.0)
            numbers.tolist()
            return (time.perf_counter() - began) / steps

        steps = math.ceil(TIMED_SECONDS / timed(1))
        return min(timed(steps) for _ in range(TIMED_ROUNDS))


class _Probe:
    """Samples the gradients where the optimizer gets them, so a CUDA graph samples them too."""

    def __init__(self, learner: Learner, updates: bool = True) -> None:
        self._optimizer, update = learner.optimizer, learner.optimizer.step
        self._sampled: dict[str, Tensor] = {}

        def sample_and_update(skip: Tensor) -> None:
            for name, weight in self._optimizer.trained.items():
                if weight.grad is not None:
                    self._sampled[name] = weight.grad.flatten()[:: weight.numel() // SAMPLED | 1].clone()
            if updates:
                update(skip)

        self._optimizer.step = sample_and_update  # type: ignore[method-assign]

    def findings(self, numbers: Tensor) -> _Findings:
        del self._optimizer.step
        loss, grad_norm = numbers.tolist()
        return _Findings(
            loss, grad_norm, {name: each.to("cpu", copy=True) for name, each in self._sampled.items()}
        )


def _repeatable(spec: Spec) -> Spec:
    """Compiled code draws other random numbers, clipping would hide a wrong scale, and an overflow all."""
    model = spec.model
    model.dropout, spec.optimizer.clip = 0.0, spec.optimizer.clip and 1e30
    model.config |= dict.fromkeys(model.kind.dropout_fields, 0.0)
    if model.lora:
        model.lora.dropout = 0.0
    if spec.train.loss_scale:
        spec.train.loss_scale.initial = min(1024, spec.train.loss_scale.initial)
    return spec


def serve(connection: Connection) -> None:
    """It ends after any error, which may have spoilt its CUDA context."""
    subject: TrialInput = connection.recv()
    rig, device = None, torch.device("cpu") if subject.gpu is None else torch.device("cuda", subject.gpu)
    while True:
        paths = connection.recv()
        try:
            rig = rig or _Rig(subject)
            with devices.memory_cap(device, subject.room_bytes) if subject.room_bytes else nullcontext():
                connection.send((rig.run(paths), True))
        except Exception as error:
            if cuda_errors.is_out_of_memory(error):
                trial = Trial(paths, "it ran out of memory", subject.room_bytes)
            else:
                trial = Trial(
                    paths, f"it failed with {type(error).__name__}: {' '.join(str(error).split())[:300]}"
                )
            connection.send((trial, False))
            return


def main() -> None:
    if sys.platform == "linux":  # a worker is ended with SIGKILL, and this must not keep its GPU then
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    serve(Connection(int(sys.argv[1])))
