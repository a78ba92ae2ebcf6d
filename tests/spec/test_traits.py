"""A key declares once what it names and affects, and every list of keys follows."""

from pathlib import Path
from typing import Annotated, get_args

import pytest
from pydantic import BaseModel

from raytrain.data.sources.access_policy import AccessPolicy
from raytrain.errors import SpecError
from raytrain.experiments.trunks import plan_trunks
from raytrain.spec import Spec
from raytrain.spec.loading import Origins, anchor_paths
from raytrain.spec.traits import Affects, Names, traits_of
from raytrain.spec.values import Text
from tests.support.samples import tiny_values


class Extended(Spec):
    forgotten: Text | None = None
    switch: Annotated[Text | None, Names.KILL_SWITCH, Affects.NOTHING] = None


def extended(**keys):
    return Extended.model_validate(tiny_values({"builtin": "python-stdlib"}) | keys)


def sections(annotation):
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
        inner = [field.annotation for field in annotation.model_fields.values()]
    else:
        inner = get_args(annotation)
    for each in inner:
        yield from sections(each)


def undeclared(spec):
    traits = {(s.__name__, name): traits_of(s, name) for s in sections(spec) for name in s.model_fields}
    return [key for key, each in traits.items() if each.takes_text and not each.names]


def test_every_key_that_takes_text_declares_what_it_names():
    assert undeclared(Spec) == [] and undeclared(Extended) == [("Extended", "forgotten")]


def test_a_member_may_not_use_a_key_that_declares_nothing():
    policy = AccessPolicy(["/shared"], [], Path("/home"))
    policy.check(extended(switch="/shared/stop"))
    for keys in ({"forgotten": "/shared/file"}, {"switch": "/etc/passwd"}):
        with pytest.raises(SpecError, match=f"{next(iter(keys))}: .* is not allowed"):
            policy.check(extended(**keys))


def test_a_declared_path_is_anchored_at_the_specs_folder(tmp_path):
    anchor_paths(spec := extended(switch="stop"), tmp_path, Origins("spec"))
    assert spec.switch == str(tmp_path / "stop")


def test_runs_share_a_trunk_across_a_key_only_if_it_declares_that_they_may():
    assert plan_trunks([extended(switch="a"), extended(switch="b")])[1].steps == 19
    assert plan_trunks([extended(forgotten="a"), extended(forgotten="b")]) == [None, None]
