"""Private names of Ray, torch and transformers stand only in the compat modules, and each still exists."""

import inspect
import re
from pathlib import Path

import torch

import raytrain
from raytrain.data.tokenizers.compat import render_chat
from raytrain.runtime import ray_compat, train_compat
from raytrain.spec.configs import config_of
from raytrain.training import compat
from raytrain.training.models.building import build_model
from tests.support.samples import tiny_spec

PRIVATE = re.compile(
    r"\b(ray|torch|transformers)(\.\w+)*\._[a-z]|\bray\.(train|autoscaler)\.v2|__internal_"
    r"|transformers\.(integrations|modeling_|utils\.\w)"
)


def test_no_other_module_has_one():
    root = Path(raytrain.__file__).parent
    files = [*root.rglob("*.py"), *root.parent.glob("cli/**/*.py")]
    assert {path.name for path in files if PRIVATE.search(path.read_text())} == {
        "compat.py",
        "ray_compat.py",
        "train_compat.py",
    }


def test_those_of_ray():
    assert callable(ray_compat.state.available_resources_per_node) and callable(
        ray_compat.state.get_draining_nodes
    )
    assert {"include_gitignore", "scratch_dir"} <= {
        *inspect.signature(ray_compat.upload_working_dir_if_needed).parameters
    }
    from ray._common.constants import HEAD_NODE_RESOURCE_NAME

    assert ray_compat.HEAD_RESOURCE == HEAD_NODE_RESOURCE_NAME
    for ours in (
        train_compat.NoAutoscalingPolicy,
        train_compat.ControllerExitCallback,
        train_compat.EarlyExitCallback,
        train_compat.torch_trainer(),
    ):
        overridden = [name for name, value in vars(ours).items() if inspect.isfunction(value)]
        assert overridden and all(hasattr(ours.__base__, name) for name in overridden)


def test_those_of_torch():
    compat.lift_recompile_limit()  # Dynamo's config refuses a name that it does not have
    assert issubclass(compat.compile_error(), RuntimeError)
    assert compat.graphs_compiled() >= 0 and Path(compat.compile_cache_folder()).is_absolute()
    weight = torch.ones(2, requires_grad=True)
    weight.grad, optimizer = torch.ones(2), torch.optim.AdamW([weight], fused=True)
    compat.set_found_inf(optimizer, torch.ones(()))
    optimizer.step()
    assert weight.tolist() == [1, 1]


def test_those_of_transformers():
    model = build_model("llama", config_of(tiny_spec("x"), 0), 0)
    block = model.model.layers[0]
    assert isinstance(block, compat.GradientCheckpointingLayer)
    assert not block.gradient_checkpointing
    compat.enable_activation_checkpointing(model)
    assert block.gradient_checkpointing
    template = "{{ messages[0].content }}{% generation %}{{ end }}{% endgeneration %}"
    assert render_chat([{"content": "hi"}], None, template, {"end": "!"}, False, True) == ("hi!", [(2, 3)])
