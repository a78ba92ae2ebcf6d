from raytrain.runtime.worker.meter import Meter
from tests.support import nvml_stand_in


def test_readings_are_in_our_units_and_one_that_the_gpu_lacks_is_absent(monkeypatch):
    nvml_stand_in.install(monkeypatch, lacking=["Temperature"])
    meter = Meter(0, print)
    first, second = meter.read(), meter.read()
    assert "cpu_cores" not in first and second.pop("cpu_cores") >= 0 and second.pop("memory_bytes") > 10**7
    assert 0 < second.pop("host_memory") < 1 and 0 <= second.pop("host_load", 0) <= 1
    assert second == {"gpu_load": 0.87, "gpu_memory_bytes": 12 * 2**30, "gpu_watts": 410, "gpu_joules": 820}
