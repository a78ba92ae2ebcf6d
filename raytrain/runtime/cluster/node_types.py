"""The node types that the autoscaler may start. Ray has no API for them, so its config file is read."""

from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import msgspec
import psutil
from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from raytrain.errors import BadInput
from raytrain.types.status import MachineType

ACCELERATOR_PREFIX = "accelerator_type:"
UNLIMITED = 10**6


class NodeTypes(NamedTuple):
    kinds: list[MachineType]  # Each count is the most nodes of that type.
    max_nodes: int  # The most worker nodes, of all types together.
    head: str | None = None  # The name of the head's type.


class _NodeType(msgspec.Struct):
    resources: dict[str, float] = {}
    max_workers: int = UNLIMITED


class _AutoscalingConfig(msgspec.Struct):
    available_node_types: dict[str, _NodeType]
    head_node_type: str | None = None
    max_workers: int = UNLIMITED


def gpu_type_in(resources: dict[str, float]) -> str | None:
    for name in resources:
        if name.startswith(ACCELERATOR_PREFIX):
            return name.removeprefix(ACCELERATOR_PREFIX)
    return None


def read_node_types(path: Path) -> NodeTypes:
    try:
        config = msgspec.convert(YAML(typ="safe").load(path.read_bytes()), _AutoscalingConfig)
    except (OSError, YAMLError, msgspec.ValidationError) as error:
        cause = " ".join(str(error).split())
        raise BadInput(f"{path} cannot be read as an autoscaling config: {cause}") from None
    kinds = [
        MachineType(
            cpus=int(kind.resources.get("CPU", 0)),
            gpus=int(kind.resources.get("GPU", 0)),
            gpu_type=gpu_type_in(kind.resources),
            gpu_bytes=None,
            count=min(kind.max_workers, config.max_workers),
        )
        for name, kind in config.available_node_types.items()
        if name != config.head_node_type
    ]
    return NodeTypes(kinds=kinds, max_nodes=config.max_workers, head=config.head_node_type)


def config_of_local_autoscaler(gcs_address: str) -> Path | None:
    """Finds the config that this cluster's autoscaler was started with, if it runs on this machine."""
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            flags = dict(part.split("=", 1) for part in process.cmdline() if "=" in part)
            if flags.get("--gcs-address") == gcs_address and "--autoscaling-config" in flags:
                return Path(process.cwd(), Path(flags["--autoscaling-config"]).expanduser())
    return None
