"""The deployment files and the examples, held against their tools' own schemas."""

import json
import os
import re
import subprocess
import sys
import tomllib
from importlib.resources import files
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ruamel.yaml import YAML

from raytrain.experiments.pipelines import is_a_pipeline, load_stages
from raytrain.runtime.cluster.node_types import read_node_types
from raytrain.spec import load_spec
from raytrain.types.status import MachineType
from tests.support.tools import needs

ROOT = Path(__file__).parents[2]
CLUSTER = ROOT / "cluster"


def documents_of(name):
    return list(YAML(typ="safe").load_all((CLUSTER / name).read_text()))


def complaints(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode and done.stdout + done.stderr


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml", "own-machines.yaml"])
def test_a_launcher_file_fits_rays_schema(name):
    (config,) = documents_of(name)
    jsonschema.validate(config, json.loads(files("ray.autoscaler").joinpath("ray-schema.json").read_text()))
    for key in [key for key in config if key.endswith("_commands")]:
        assert not complaints("bash", "-n", "-c", "\n".join(config[key]))


def test_the_kuberay_manifest_fits_kubernetes_schemas_and_rays_autoscaler_reads_it(tmp_path):
    claim, nodes, cluster = documents_of("kuberay.yaml")
    groups = [cluster["spec"]["headGroupSpec"], *cluster["spec"]["workerGroupSpecs"]]
    pods = [
        {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "p"}, **group["template"]}
        for group in groups
    ]
    for resource in (claim, nodes, *pods):
        kubernetes_validate.validate(resource, kubernetes_validate.latest_version(), strict=True)
    cluster["metadata"]["namespace"] = "default"
    workers = _derive_autoscaling_config_from_ray_cr(cluster)["available_node_types"]["gpu"]
    (tmp_path / "nodes.yaml").write_text(nodes["data"]["nodes.yaml"])
    (told,) = read_node_types(tmp_path / "nodes.yaml").kinds
    assert (told.cpus, told.gpus, told.count) == (
        *map(workers["resources"].get, ("CPU", "GPU")),
        workers["max_workers"],
    )


def test_the_nodes_that_a_launcher_file_can_add_are_known():
    assert read_node_types(CLUSTER / "aws.yaml") == ([MachineType(4, 1, "L4", None, 4)], 4, "head")


def test_the_dockerfile_passes_hadolint():
    assert not complaints(Path(sys.executable).with_name("hadolint"), CLUSTER / "Dockerfile")


@needs("docker-compose")
def test_compose_accepts_its_file():
    assert not complaints("docker-compose", "--file", CLUSTER / "compose.yaml", "config", "--quiet")


@pytest.mark.parametrize("path", sorted(ROOT.glob("examples/**/*.yaml")), ids=lambda path: path.name)
def test_an_example_is_a_valid_spec(path):
    if is_a_pipeline(path):
        assert len(load_stages(path)) > 1
    else:
        assert load_spec(path).spec.name == path.stem


def test_the_image_gets_what_the_wheel_is_built_from_and_nothing_unnamed():
    patterns = [line for line in (ROOT / ".dockerignore").read_text().splitlines() if line[0] != "#"]
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    folders = {Path(path).parts[0] for path in [*wheel["packages"], *wheel["force-include"]]}
    assert patterns[0] == "*"
    assert {f"!{name}" for name in [*folders, "pyproject.toml", "README.md", "LICENSE"]} <= set(patterns)


def test_root_makes_the_gpus_device_files_for_a_unit_that_may_gain_no_privileges():
    lines = (CLUSTER / "raytrain.service").read_text().splitlines()
    as_root = [Path(line.split()[0]).name for line in lines if line.startswith("ExecStartPre=-+")]
    assert as_root == ["nvidia-smi", "nvidia-modprobe"]


@pytest.mark.parametrize(("total", "asked"), [("8", ["--gpus=5"]), ("a100:4", ["--gpus=a100:1"]), ("", [])])
def test_the_other_nodes_step_asks_only_for_their_part_of_the_jobs_gpus(tmp_path, total, asked):
    (tmp_path / "srun").write_text('#!/bin/sh\necho "$@"')
    (tmp_path / "srun").chmod(0o755)
    script = (CLUSTER / "slurm.sbatch").read_text()
    functions = re.findall(r"^\w+\(\) {$.*?^}$", script, re.MULTILINE | re.DOTALL)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}",
        "CUDA_VISIBLE_DEVICES": "0,1,2",
        "SLURM_GPUS": total,
    }
    command = ["bash", "-c", "\n".join([*functions, "on_the_other_nodes true"])]
    options = subprocess.check_output(command, env=environment, text=True).split()
    assert [option for option in options if option.startswith("--gpus")] == asked
