"""From a spec and a device to a learner on its fast paths."""

from collections.abc import Callable
from pathlib import Path
from typing import Protocol

import torch

from raytrain.data.cache.shards import Ids
from raytrain.errors import BadInput
from raytrain.spec import Spec
from raytrain.training import compat, cuda_errors
from raytrain.training.auto import resolve_auto, why_impossible, why_not
from raytrain.training.fast.compiling import why_compiling_cannot_work
from raytrain.training.fast.proof import ProofProgress, ProofStore, prove
from raytrain.training.fast.trials import TrialInput
from raytrain.training.process_group import ProcessGroup
from raytrain.training.step import Learner
from raytrain.types.fast_paths import FAST_PATHS, FastPath, PathChoice


class FirstBatch(Protocol):
    eos_id: int | None
    has_examples: bool

    def batch(self, step: int) -> Ids: ...


class Chooser(ProofProgress, Protocol):
    def chose(self, spec: Spec, choice: PathChoice) -> None:
        """Every `auto` of the spec is resolved, for this attempt and all later ones."""

    def log(self, text: str) -> None: ...


class CaptureFailed(BadInput):
    pass


def choose_paths(
    asked: Spec,
    batches: FirstBatch,
    device: torch.device,
    report: Chooser,
    proofs: ProofStore | None,
    base_model: Callable[[], Path],
) -> Spec:
    spec, packed, on_cpu = resolve_auto(asked, device), batches.has_examples, device.type == "cpu"
    open_paths = [name for name in FAST_PATHS if getattr(asked.train, name) == "auto"]
    reasons = {name: why_not(name, spec, device, packed) for name in open_paths}
    if proofs and {"compile", "cuda_graph"} & {*open_paths} and "fused_loss" in proofs.terms.automatic:
        reasons.setdefault("fused_loss", None)  # it may have been turned on so that the run fits
    if open_paths == ["sparse_attention"] and not reasons["sparse_attention"]:
        reasons["sparse_attention"] = "it is proved only with another path that is auto"
    for name in FAST_PATHS.keys() - reasons.keys():
        if getattr(spec.train, name) and (reason := why_impossible(name, spec, device, packed)):
            reasons[name] = reason
    if spec.train.sparse_attention and not spec.train.compile:
        reasons["sparse_attention"] = reasons.get("sparse_attention") or "it needs compiled code"
    ruled_out = [FastPath(name, False, reason) for name, reason in reasons.items() if reason]
    _take(spec, ruled_out)
    candidates = tuple(name for name in FAST_PATHS if name in reasons and not reasons[name])
    if candidates and proofs:
        trial_spec = spec.model_copy(deep=True)
        _take(trial_spec, [FastPath(name, False, "") for name in candidates if name in open_paths])
        weights, gpu = base_model() if spec.model.base else None, None if on_cpu else device.index
        subject = TrialInput(
            trial_spec.to_json(), batches.batch(1), batches.eos_id, packed, weights, gpu,
            torch.get_num_threads(), proofs.room_bytes,
        )  # fmt: skip
        choice = prove(subject, candidates, proofs, report)
    else:
        reason = "on the CPU it needs no proof" if on_cpu else "it has no proof: `settings --proof` is off"
        choice = PathChoice([FastPath(name, on_cpu, reason) for name in candidates])
    _take(spec, choice.paths)
    report.chose(spec, PathChoice([*choice.paths, *ruled_out], choice.proof, choice.card, choice.trial))
    return spec


def _take(spec: Spec, paths: list[FastPath]) -> None:
    for path in paths:
        setattr(spec.train, path.name, path.used)


def speed_up(learner: Learner, spec: Spec, batch: Ids, report: Chooser, process_group: ProcessGroup) -> None:
    """Compiles, joins the other workers and captures, as the spec says."""
    if spec.train.compile:
        report.doing("compiling")
        if obstacle := next(filter(None, process_group.gather(_try_compiling(learner, batch))), None):
            report.log(f"training uncompiled, because {obstacle}")
            learner.stay_uncompiled()
            off = [
                FastPath(name, False, obstacle)
                for name in ("compile", "sparse_attention")
                if getattr(spec.train, name)
            ]
            _take(spec, off)
            report.chose(spec, PathChoice(off))
    learner.join_group(batch)
    if spec.train.cuda_graph:
        _capture(learner, batch)


def _try_compiling(learner: Learner, batch: Ids) -> str | None:
    if obstacle := why_compiling_cannot_work(learner.device):
        return obstacle
    try:
        learner.compile(batch)
    except compat.compile_error() as error:
        if cuda_errors.is_out_of_memory(error) or cuda_errors.is_from_cuda(error):
            raise
        return f"torch.compile failed: {' '.join(str(error).split())[:300]}"
    return None


def _capture(learner: Learner, batch: Ids) -> None:
    """A failed capture can leave the stream unusable, so there is no going on without the graph."""
    try:
        learner.capture(batch)
    except RuntimeError as error:
        if cuda_errors.is_out_of_memory(error):
            raise
        cause = " ".join(str(error).split())[:300]
        raise CaptureFailed(
            f"its step cannot be captured, so set train.cuda_graph to false: {cause}"
        ) from error
