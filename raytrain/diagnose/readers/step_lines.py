"""Trainers that print one line for a step: nanoGPT, nanochat, torchtitan and llm.c."""

import re
from dataclasses import dataclass

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.diagnose.readers.numbers import Names, record_of

_N = r"[-+]?(?:\d[\d,]{0,20}(?:\.\d{1,20})?(?:e[-+]?\d{1,3})?|nan|inf)"
_STEP, _TOTAL = r"(?P<step>\d{1,12})", r"(?P<total>\d{1,12})"
_NAMES: Names = {"mfu": ("mfu", 0.01), "minutes_left": ("seconds_left", 60)}


@dataclass(frozen=True)
class _Trainer:
    name: str
    steps: tuple[str, ...]  # each form of its line, up to what shows that the loss is whole
    fields: tuple[str, ...]  # that such a line may have
    validations: tuple[str, ...]
    start: str | None = None  # a line that it prints once, as it starts
    total: str | None = None
    end: str | None = None
    first_step: int = 1  # its number


_TRAINERS = (
    _Trainer(
        "nanoGPT",
        steps=(rf"\biter {_STEP}: loss (?P<loss>{_N}), time (?P<step_ms>{_N})ms",),
        fields=(r"mfu (?P<mfu>[\d.]{1,12})%", rf"\blr (?P<lr>{_N})\s"),
        validations=(rf"\bstep {_STEP}: train loss {_N}, val loss (?P<val_loss>{_N})\s",),
        start="tokens per iteration will be: ",
        total=rf"^(?:Overriding: )?max_iters = {_TOTAL}\s",
    ),
    _Trainer(
        "nanochat",
        steps=(rf"\bstep {_STEP}(?:/{_TOTAL})? \([\d.]+%\) \| loss: (?P<loss>{_N}) \|",),
        fields=(
            rf"grad norm: (?P<grad_norm>{_N}) ",
            rf"dt: (?P<step_ms>{_N})ms",
            rf"tok/sec: (?P<tokens_per_second>{_N}) ",
            rf"mfu: (?P<mfu>{_N})%? ",
            rf"lrm: (?P<lr_multiplier>{_N}) ",
            rf"eta: (?P<minutes_left>{_N})m",
        ),
        validations=(rf"\bStep {_STEP} \| Validation bpb: (?P<val_bpb>{_N})\s",),
        end="Minimum validation bpb: ",
        first_step=0,
    ),
    _Trainer(
        "torchtitan",
        steps=(rf"(?<!validate )\bstep: +{_STEP} +loss: +(?P<loss>{_N}) +(?:grad_norm|memory):",),
        fields=(
            rf"grad_norm: +(?P<grad_norm>{_N}) ",
            rf"(?:tps|wps): (?P<tokens_per_second_per_gpu>{_N}) ",
            rf"tflops: (?P<tflops_per_gpu>{_N}) ",
            rf"mfu: (?P<mfu>{_N})%",
        ),
        validations=(rf"\bvalidate step: +{_STEP} +loss: +(?P<val_loss>{_N}) ",),
        start="Starting job: ",
        total=rf"total steps {_TOTAL}\b",
        end="Training completed",
    ),
    _Trainer(
        "llm.c",
        steps=(
            rf"\bstep +{_STEP}/{_TOTAL}(?: \||:) (?:train )?loss +(?P<loss>{_N}) (?:\(|\||norm)",
            rf"^step {_STEP}: train loss (?P<loss>{_N}) \(took",
            rf"^s:{_STEP} trl:(?P<loss>{_N})\s",
        ),
        fields=(
            rf"norm[ :] *(?P<grad_norm>{_N})\s",
            rf"\blr[ :](?P<lr>{_N})\s",
            rf"[ (](?P<step_ms>{_N}) ms\b",
            r" (?P<mfu>[\d.]{1,12})% \w+ MFU",
            rf" (?P<tokens_per_second>{_N}) tok/s",
        ),
        validations=(rf"^val loss (?P<val_loss>{_N})\s", rf"^s:{_STEP} tel:(?P<val_loss>{_N})\s"),
        end="total average iteration time: ",
    ),
)
_HINT = re.compile(
    r"loss|bpb|trl:|tel:|max_iters|total steps|tokens per iter|Starting job|completed|total aver"
)


class StepLines:
    def __init__(self, attempts: LoggedAttempts) -> None:
        self._attempts = attempts
        self._totals: dict[str, int] = {}

    def read(self, line: str) -> bool:
        return _HINT.search(line) is not None and any(self._read(each, line) for each in _TRAINERS)

    def _read(self, trainer: _Trainer, line: str) -> bool:
        attempts, is_known = self._attempts, self._attempts.format == trainer.name
        if found := _first_match(trainer.steps, line):
            self._step(trainer, found, line)
        elif (is_known or not attempts.format) and (found := _first_match(trainer.validations, line)):
            step = int(found.pop("step", None) or attempts.last_record.get("step") or 0)
            attempts.validate(trainer.name, {"step": step} | record_of(found.items(), {}))
        elif trainer.total and (total := re.search(trainer.total, line)):
            self._totals[trainer.name] = int(total["total"])
            return False
        elif is_known and trainer.start and trainer.start in line:
            attempts.start()
        elif is_known and trainer.end and trainer.end in line:
            attempts.finish(trainer.name, {})
        else:
            return False
        return True

    def _step(self, trainer: _Trainer, found: dict[str, str], line: str) -> None:
        step, total = int(found.pop("step")), int(found.pop("total", 0)) or self._totals.get(trainer.name)
        step += 1 - trainer.first_step
        if step == self._attempts.last_record.get("step"):  # by another rank
            return
        for pattern in trainer.fields:
            found |= _first_match((pattern,), line)
        numbers = ((name, text.replace(",", "")) for name, text in found.items())
        self._attempts.progress(step, total)
        self._attempts.train(trainer.name, {"step": step} | record_of(numbers, _NAMES))


def _first_match(patterns: tuple[str, ...], line: str) -> dict[str, str]:
    match = next(filter(None, (re.search(pattern, line) for pattern in patterns)), None)
    return {name: text for name, text in match.groupdict().items() if text is not None} if match else {}
