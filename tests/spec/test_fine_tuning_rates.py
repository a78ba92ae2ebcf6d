"""The default learning rate of a fine-tune."""

import pytest

from raytrain.spec.presets import fine_tuning


@pytest.mark.parametrize(
    ("layers", "hidden", "full", "lora"),
    [(2, 64, 3e-3, 3e-3), (4, 256, 6.4e-4, 3e-3), (6, 512, 1.1e-4, 6.4e-4), (30, 576, 5e-5, 3e-4)],
)
def test_a_smaller_model_takes_a_higher_rate_up_to_one_limit(layers, hidden, full, lora):
    assert fine_tuning(layers, hidden, has_lora=False).lr == full
    assert fine_tuning(layers, hidden, has_lora=True).lr == lora
