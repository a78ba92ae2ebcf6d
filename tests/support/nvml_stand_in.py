"""Stands in for NVIDIA's driver, in NVML's own types and units. The values are made up."""

from itertools import count

import pynvml


def install(monkeypatch, lacking=()):
    def unsupported(*_):
        raise pynvml.NVMLError(pynvml.NVML_ERROR_NOT_SUPPORTED)

    millijoules = count(5_000_000_000, 820_000)
    answers = {
        "Count": lambda: 1,
        "HandleByIndex": lambda index: index,
        "UtilizationRates": lambda _: pynvml.c_nvmlUtilization_t(gpu=87, memory=40),
        "MemoryInfo": lambda _, version: pynvml.c_nvmlMemory_v2_t(total=80 * 2**30, used=12 * 2**30),
        "Temperature": lambda *_: 61,
        "PowerUsage": lambda _: 410_000,
        "TotalEnergyConsumption": lambda _: next(millijoules),
    }
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setattr(pynvml, "nvmlInit", lambda: None)
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, f"nvmlDeviceGet{name}", unsupported if name in lacking else answer)
