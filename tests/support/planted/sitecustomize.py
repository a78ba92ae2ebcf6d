"""Plants faults in every process that has this folder on its path. The file $PLANTED says which."""

import ctypes
import json
import os
import sys
import time
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace

import planted_lean_start
import planted_pace


def _plant_in_the_fused_loss(losses):
    sound = losses.FusedLoss.forward

    def forward(self, rows):
        loss, self.passes = sound(self, rows), getattr(self, "passes", 0) + self.training
        planted = json.loads(Path(os.environ["PLANTED"]).read_text())
        is_later = "later" in planted and sys.argv[0] != "-c" and self.passes > 12
        fault = planted["later"] if is_later else planted.get("always")
        if fault == "wrong":
            return loss + 0.1 * (loss - loss.detach())
        if fault == "crash":
            ctypes.string_at(0)
        if fault == "hang":
            time.sleep(3600)
        if fault == "memory":
            loss.new_empty(2**50)
        if fault == "error":
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return loss

    losses.FusedLoss.forward = forward


def _plant_two_cards(pynvml):
    memory = SimpleNamespace(total=24 * 2**30, reserved=0, used=0)
    vars(pynvml).update(
        nvmlInit=lambda: None,
        nvmlDeviceGetCount=lambda: 2,
        nvmlDeviceGetHandleByIndex=lambda index: index,
        nvmlDeviceGetName=lambda _: "Planted",
        nvmlDeviceGetMemoryInfo=lambda *_, **__: memory,
    )


class _AfterImport:
    @staticmethod
    def find_spec(name, path, target=None):
        if name in _PLANTS and (spec := PathFinder.find_spec(name, path)):
            load = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (load(module), _PLANTS[name](module))
            return spec
        return None


_PLANTS = (
    {"raytrain.training.objectives.fused_loss": _plant_in_the_fused_loss} if "PLANTED" in os.environ else {}
)
_PLANTS |= {"pynvml": _plant_two_cards} if "PLANTED_CARDS" in os.environ else {}
_PLANTS |= planted_pace.plants() | planted_lean_start.plants()
sys.meta_path.insert(0, _AfterImport)
