"""Trainers that print one line for a step: nanoGPT, modded-nanogpt, nanochat, torchtitan and llm.c."""

import re
from dataclasses import dataclass

from raytrain.diagnose.attempts import LoggedAttempts
from raytrain.diagnose.readers.numbers import Names, record_of
from raytrain.diagnose.readers.ranks import Repeats, without_rank
from raytrain.metrics import Record

_N = r"[-+]?(?:\d[\d,]{0,20}(?:\.\d{1,20})?(?:e[-+]?\d{1,3})?|nan|inf)"
_STEP = r"(?P<step>\d{1,12})"
_TOTAL = r"(?P<total>\d{1,12})"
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
    progress: str | None = None  # a line with a step and no loss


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
        steps=(
            rf"\bstep {_STEP}/{_TOTAL} \([\d.]+%\) \| loss: (?P<loss>{_N}) \|",
            rf"\bstep {_STEP} \([\d.]+%\) \| loss: (?P<loss>{_N}) \|",
            rf"\bStep {_STEP}(?:/{_TOTAL})?(?: \([^|]*\))? \| Training loss: (?P<loss>{_N})[ |\n]",
            rf"\bStep {_STEP}/{_TOTAL} \| Average reward: (?P<reward>{_N}) \|",
        ),
        fields=(
            rf"grad norm: (?P<grad_norm>{_N}) ",
            rf"dt: (?P<step_ms>{_N})ms",
            rf"tok/sec: (?P<tokens_per_second>{_N}) ",
            rf"mfu: (?P<mfu>{_N})%? ",
            rf"lrm: (?P<lr_multiplier>{_N})[ |]",
            rf"Average sequence length: (?P<sequence_length>{_N})\s",
            rf"eta: (?P<minutes_left>{_N})m",
        ),
        validations=(
            rf"\bStep {_STEP} \| Validation bpb: (?P<val_bpb>{_N})\s",
            rf"\bStep {_STEP} \| Validation loss: (?P<val_loss>{_N})\s",
        ),
        end="Minimum validation bpb: ",
        first_step=0,
    ),
    _Trainer(
        "modded-nanogpt",
        steps=(rf"\bstep: ?{_STEP}/{_TOTAL} (?:\S+ )*?train_loss: ?(?P<loss>{_N})\s",),
        fields=(r"step_avg: ?(?P<step_ms>[\d.]{1,12})ms", rf"\bgrad_norm: ?(?P<grad_norm>{_N})\s"),
        validations=(rf"\bstep: ?{_STEP}/{_TOTAL} (?:\S+ )*?val_loss: ?(?P<val_loss>{_N})\s",),
        progress=rf"\bstep: ?{_STEP}/{_TOTAL} train_time:\S+ step_avg:\S+ms",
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
    r"loss|reward|train_time|bpb|trl:|tel:"
    r"|max_iters|total steps|tokens per iter|Starting job|completed|total aver"
)


class StepLines:
    def __init__(self, attempts: LoggedAttempts) -> None:
        self._attempts = attempts
        self._repeats = Repeats(attempts)
        self._totals: dict[str, int] = {}
        self._last_validation: tuple[dict[str, str], Record] = ({}, {})

    def read(self, line: str) -> bool:
        if not _HINT.search(line):
            return False
        text = without_rank(line).lstrip()
        return any(self._read(each, line, text) for each in _TRAINERS)

    def _read(self, trainer: _Trainer, line: str, text: str) -> bool:
        """`text` is the line without its rank's label."""
        attempts = self._attempts
        for form in trainer.steps:
            found = _first_match((form,), text)
            if found:
                self._step(trainer, form, found, line)
                return True
        is_known = attempts.format == trainer.name
        found = _first_match(trainer.validations, text)
        if found and (is_known or not attempts.format or "step" in found):
            self._validation(trainer, found)
        elif trainer.progress and (found := _first_match((trainer.progress,), text)):
            attempts.format = trainer.name
            values = record_of(_fields_in(trainer, line).items(), _NAMES)
            attempts.progress(int(found["step"]), int(found["total"]), values)
        elif trainer.total and (total := re.search(trainer.total, text)):
            self._totals[trainer.name] = int(total["total"])
            return False
        elif is_known and trainer.start and trainer.start in line:
            attempts.note_start_line()
        elif is_known and trainer.end and trainer.end in line:
            attempts.finish(trainer.name, {})
        else:
            return False
        return True

    def _step(self, trainer: _Trainer, form: str, found: dict[str, str], line: str) -> None:
        step = int(found.pop("step")) + 1 - trainer.first_step
        total = int(found.pop("total", 0)) or self._totals.get(trainer.name)
        found |= _fields_in(trainer, line)
        numbers = ((name, text.replace(",", "")) for name, text in found.items())
        record = {"step": step} | record_of(numbers, _NAMES)
        if not self._repeats.has(line, record, total, form):
            self._attempts.step(trainer.name, record, total, form)

    def _validation(self, trainer: _Trainer, found: dict[str, str]) -> None:
        attempts = self._attempts
        if self._last_validation == (found, attempts.last_record):  # Another rank has printed it.
            return
        if "step" in found:
            step = int(found["step"])
        else:  # After a closing line, it is the next training's first.
            step = 0 if attempts.current.end == "finished" else int(attempts.last_record.get("step") or 0)
        values = record_of(((name, text) for name, text in found.items() if name.startswith("val_")), {})
        attempts.validate(trainer.name, {"step": step} | values)
        self._last_validation = (found, attempts.last_record)

        total = attempts.current.total_steps
        if "total" in found and step >= (attempts.current.step or 0):
            attempts.progress(step, int(found["total"]))
        elif trainer.first_step == 0 and "val_loss" in values and step + 1 == total:
            attempts.progress(step + 1, total)  # nanochat's fine-tune only validates in its last step.


def _fields_in(trainer: _Trainer, line: str) -> dict[str, str]:
    fields: dict[str, str] = {}
    for pattern in trainer.fields:
        fields |= _first_match((pattern,), line)
    return fields


def _first_match(patterns: tuple[str, ...], line: str) -> dict[str, str]:
    match = next(filter(None, (re.search(pattern, line) for pattern in patterns)), None)
    return {name: text for name, text in match.groupdict().items() if text is not None} if match else {}
