"""Who a worker is, and what it computes with."""

import os
import socket
from contextlib import suppress

import pynvml

from raytrain.runtime.cluster.gpus import card_and_driver
from raytrain.training.devices import processor_name
from raytrain.types.provenance import Environment
from raytrain.types.runs import Slot, Worker
from raytrain.utils.versions import library_versions


def introduction(attempt: int, slot: Slot) -> tuple[Worker, Environment]:
    host = socket.gethostname()
    device = processor_name()
    versions = library_versions()
    if slot.device is not None and slot.gpu_bytes:
        device = "a GPU that NVML does not name"
        with suppress(pynvml.NVMLError, IndexError):
            device, driver = card_and_driver(slot.device)
            versions = versions | {"driver": driver}
    place = "cpu" if slot.device is None else f"gpu:{slot.device}"
    return Worker(slot.node, os.getpid(), place, host), Environment(attempt, host, device, versions)
