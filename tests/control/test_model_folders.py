"""A member's model folder names no code."""

import json

import pytest

from raytrain.control.models.folders import copy_origin
from raytrain.errors import DataError
from tests.support.models import write_model


def with_config(folder, **changes):
    path = write_model(folder) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return str(folder)


def test_what_would_fetch_code_is_left_out_of_the_copy_and_of_its_hash(tmp_path):
    named = dict.fromkeys(
        ("_attn_implementation_internal", "experts_implementation", "auto_map"), "some/kernel"
    )
    plain, other = (
        copy_origin(with_config(tmp_path / name, **changes), tmp_path / f"{name}-copy", is_trusted=False)
        for name, changes in (("plain", {}), ("other", named))
    )
    assert plain.digest == other.digest and "kernel" not in (tmp_path / "other-copy/config.json").read_text()


@pytest.mark.parametrize("changes", [{"transformers_weights": "a.bin"}, {"model_type": "mamba"}])
def test_other_weights_or_another_family_are_refused(tmp_path, changes):
    with pytest.raises(DataError, match=r"only plain safetensors|these families"):
        copy_origin(with_config(tmp_path / "model", **changes), tmp_path / "copy", is_trusted=False)
