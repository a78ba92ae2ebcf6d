"""Whatever numbers a log holds, it gives a diagnosis or a refusal."""

import re

from hypothesis import given
from hypothesis import strategies as st

from raytrain.errors import BadInput
from tests.support import logs

STEPS = range(1, 8)
RECORDS = ", ".join(f'{{"step": {n}, "loss": 2.5, "eval_loss": 2.5, "epoch": 0.{n}}}' for n in STEPS)
LOGS = [
    *("".join(line(step, 9 / step) for step in STEPS) for line in (logs.neox, logs.nanotron, logs.ane)),
    logs.trainer([9 / step for step in STEPS], grad_norm=[1.5] * 7, mean_token_accuracy=[0.5] * 7),
    f'{{"global_step": 7, "log_history": [{RECORDS}], "max_steps": 9}}',
]
NUMBERS = st.sampled_from(["0", "-1", "nan", "1e308", "-1e308", "5e-324", "1e999", "9" * 400, "[" * 2000, ""])


@given(
    log=st.sampled_from(LOGS),
    changes=st.lists(st.tuples(st.integers(0, 99), st.integers(3, 99), NUMBERS | st.text(max_size=3))),
)
def test_any_numbers_give_a_diagnosis_or_a_refusal(doctor, log, changes):
    parts = re.split(r"(\d[\d.]*(?:[eE][-+]\d+|K|M)?)", log)
    for first, stride, value in changes:
        for index in range(2 * first + 1, len(parts), 2 * stride):
            parts[index] = value
    try:
        assert doctor(*parts).headline
    except BadInput as refusal:
        assert "no known format" in str(refusal)
