"""Proves a run's fast paths at first use, in a child process that may crash or hang at no cost to the run."""

import hashlib
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from multiprocessing import Pipe
from typing import Protocol

import torch

from raytrain.spec import cost, parse_spec
from raytrain.spec.configs import config_of
from raytrain.training.fast.ladder import Ladder, Paths
from raytrain.training.fast.trials import TrialInput
from raytrain.types.fast_paths import FAST_PATHS, FastPath, PathChoice, ProofTerms, Trial
from raytrain.version import __version__

POLL_SECONDS = 0.25
SLOW_SECONDS = 900.0  # the least that starting or compiling may take
_LIBRARIES = ("torch", "transformers", "triton", "peft")
_SHAPE_KEYS = {"seq_len", "micro_batch_size", "precision", "activation_checkpointing", "deterministic"}


class ProofStore(Protocol):
    """The trials that the service keeps."""

    terms: ProofTerms
    card: str
    driver: str
    room_bytes: int  # of the GPU, for the run's tensors

    def claim(self, key: str) -> list[Trial] | None:
        """None while another run makes that proof."""

    def note(self, key: str, trial: Trial) -> None: ...


class ProofProgress(Protocol):
    def doing(self, activity: str) -> None:
        """Something slow is under way before the first step."""

    def heartbeat(self) -> None: ...


def prove(subject: TrialInput, candidates: Paths, proofs: ProofStore, progress: ProofProgress) -> PathChoice:
    """The subject's spec has the candidates off, unless it needs one to fit."""
    spec, key, is_timed = parse_spec(subject.spec), _key(subject, proofs), subject.gpu is not None
    if (known := proofs.claim(key)) is None:
        progress.doing("waiting for the proof that a run of its shape makes")
    while known is None:
        time.sleep(POLL_SECONDS)
        progress.heartbeat()
        known = proofs.claim(key)
    is_needed = any(getattr(spec.train, name) for name in candidates)
    if is_timed and not (known or is_needed or cost.repays_a_proof(spec, proofs.terms.steps)):
        return PathChoice(
            [FastPath(name, False, "the run is too short to repay a proof") for name in candidates]
        )
    given = tuple(name for name in FAST_PATHS if getattr(spec.train, name) and name not in candidates)

    def try_out(paths: Paths) -> Trial:
        progress.doing(f"proving {', '.join(FAST_PATHS[name] for name in paths) or 'the plain path'}")
        trial = child.run(paths)
        if paths != given or not trial.fault or trial.too_little_bytes:  # else the next run may fare better
            proofs.note(key, trial)
        return trial

    with closing(_Child(subject, proofs.terms.hang_seconds, progress.heartbeat)) as child:
        ladder = Ladder(known, try_out, subject.room_bytes, proofs.terms.steps if is_timed else None)
        best, paths = ladder.climb(given, candidates)
    if best.too_little_bytes and spec.train.micro_batch_size != 1:
        raise MemoryError(f"no path fits in its proof: {best.fault}")
    if best.fault:  # the run itself will show whether it can go on as it was planned
        return PathChoice([replace(path, used=getattr(spec.train, path.name)) for path in paths])
    return PathChoice(paths, key, proofs.card, best)


def _key(subject: TrialInput, proofs: ProofStore) -> str:
    spec, versions = parse_spec(subject.spec), [__version__, torch.__version__]
    for library in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions.append(version(library))
    config = config_of(spec, subject.eos_id)
    # What a sweep varies, and no kernel depends on.
    shape = {
        key: value
        for key, value in config.items()
        if key not in (*spec.model.kind.dropout_fields, "initializer_range")
    }
    lora = spec.model.lora and spec.model.lora.model_dump(include={"rank", "targets", "embeddings"})
    step = (
        spec.train.model_dump(include=_SHAPE_KEYS),
        [each.target for each in spec.optimizer.algorithms],
        subject.batch.shape,
        subject.packed,
    )
    place = proofs.card, proofs.driver, subject.threads, versions
    text = json.dumps([place, spec.model.family, shape, lora, step], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:24]


class _Child:
    """It starts when a trial needs it, and anew after one that went wrong."""

    def __init__(self, subject: TrialInput, hang_seconds: float, heartbeat: Callable[[], None]) -> None:
        self._subject, self._hang_seconds, self._heartbeat = subject, hang_seconds, heartbeat
        self._process: subprocess.Popen[bytes] | None = None
        self._longest = 0.0

    def run(self, paths: Paths) -> Trial:
        is_slow = self._process is None or "compile" in paths
        limit = max(self._hang_seconds, SLOW_SECONDS if is_slow else 3 * self._longest)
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
            trial, goes_on = self._connection.recv()
        except (EOFError, BrokenPipeError, ConnectionResetError):
            code = self._process.wait() if self._process else 0
            self.close()
            return Trial(paths, f"it crashed: {signal.strsignal(-code) if code < 0 else f'exit code {code}'}")
        self._longest = max(self._longest, time.monotonic() - began)
        if not goes_on:
            self.close()
        assert isinstance(trial, Trial)
        return trial

    def _start(self) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            code = "from raytrain.training.fast.trials import main; main()"
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", code, str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                process_group=0,  # with its compilers
            )
        self._connection.send(self._subject)

    def close(self) -> None:
        if self._process:
            with suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()
            self._connection.close()
        self._process = None
