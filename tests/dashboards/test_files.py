"""dashboards/, checked by Prometheus's own tool and against Grafana's own model of a dashboard."""

import json
import shutil
import subprocess
from enum import Enum
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

import pytest
from grafana_foundation_sdk.cog.plugins import register_default_plugins
from grafana_foundation_sdk.models.dashboard import Dashboard

from tests.support.tools import needs

ROOT = Path(__file__).parents[2]
BOARDS = sorted(ROOT.glob("dashboards/grafana/boards/*.json"))


@needs("promtool")
def test_promtool_accepts_the_config_and_the_rules_fire_when_they_should(tmp_path):
    shutil.copytree(ROOT / "dashboards", tmp_path, dirs_exist_ok=True)
    (tmp_path / "token").write_text("secret")
    rule_tests = Path(__file__).with_name("alerts_test.yml")
    for arguments in (["check", "config", tmp_path / "prometheus.yml"], ["test", "rules", rule_tests]):
        done = subprocess.run(["promtool", *arguments], capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr


def is_a(value, kind):
    origin, parts = get_origin(kind), get_args(kind)
    if origin in (Union, UnionType):
        return any(is_a(value, part) for part in parts)
    if origin is Literal:
        return value in parts
    if origin is list:
        return isinstance(value, list) and all(is_a(item, parts[0]) for item in value)
    if kind in (Any, object) or origin is dict:
        return True
    if issubclass(kind, Enum):
        return value in [member.value for member in kind]
    return isinstance(value, {float: (int, float)}.get(kind, kind))


def check(written, model):
    """The SDK is generated from Grafana's schema. It drops unknown keys, and checks no type by itself."""
    if isinstance(written, list):
        for item, parsed in zip(written, model, strict=True):
            check(item, parsed)
    elif hasattr(model, "to_json"):
        known = model.to_json()
        assert written.keys() <= known.keys(), (
            f"{type(model).__name__} has no {written.keys() - known.keys()}"
        )
        for name, kind in get_type_hints(type(model)).items():
            assert is_a(getattr(model, name), kind | NoneType), f"{name} is no {kind}"
        for key, value in written.items():
            check(value, known[key])


@pytest.mark.parametrize("path", BOARDS, ids=lambda path: path.stem)
def test_a_dashboard_follows_grafanas_schema(path):
    register_default_plugins()
    board = json.loads(path.read_text())
    check(board, Dashboard.from_json(board))
    for wrong in (
        {"gridPosition": {}},
        {"title": 7},
        {"fieldConfig": {"defaults": {"color": {"mode": "x"}}}},
    ):
        spoilt = board | {"panels": [board["panels"][0] | wrong]}
        with pytest.raises(AssertionError):
            check(spoilt, Dashboard.from_json(spoilt))
