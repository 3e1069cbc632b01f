"""Readings of the process, the machine and its GPUs. Any thread may take them: none calls CUDA, or waits for it."""

from contextlib import suppress

import psutil
import torch

from milepost.core.children import delaying_children
from milepost.core.notices import logger

_GIB = 2**30


class Gauges:
    """Each reading has its curve's name. A load is the mean since the last reading by the same thread."""

    def __init__(self) -> None:
        self._has_sensors = True
        self._process = psutil.Process()
        self.of_machine()  # psutil's first load means nothing.

    def __call__(self) -> dict[str, float]:
        """All of them. Of several GPUs that this process uses, the later ones have their index in their names."""
        readings = self.of_process() | self.of_machine()
        for place, index in enumerate(_gpus_in_use()):
            label = f"gpu{index}" if place else "gpu"
            readings |= self.of_gpu(torch.device("cuda", index), label)
        return readings

    def of_process(self) -> dict[str, float]:
        return {"system/process_memory_gib": self._process.memory_info().rss / _GIB}

    def of_machine(self) -> dict[str, float]:
        return {
            "system/process_cpu_percent": self._process.cpu_percent(),
            "system/cpu_percent": psutil.cpu_percent(),
            "system/memory_percent": psutil.virtual_memory().percent,
        }

    def of_gpu(self, device: torch.device, label: str = "gpu") -> dict[str, float]:
        readings = {
            "memory_gib": torch.cuda.memory_allocated(device) / _GIB,
            "peak_memory_gib": torch.cuda.max_memory_allocated(device) / _GIB,
            "reserved_memory_gib": torch.cuda.memory_reserved(device) / _GIB,
            **self._read_sensors(device),
        }
        return {f"system/{label}_{name}": value for name, value in readings.items()}

    def _read_sensors(self, device: torch.device) -> dict[str, float]:
        readings: dict[str, float] = {}
        if not self._has_sensors:
            return readings
        try:
            with delaying_children():
                import pynvml
        except ImportError:
            self._has_sensors = False
            logger.info("GPU utilisation, temperature and power are not logged. To get them: pip install nvidia-ml-py")
            return readings
        # torch's wrappers find the card behind CUDA_VISIBLE_DEVICES, which NVML's own indices ignore.
        for name, read, scale in (
            ("utilization_percent", torch.cuda.utilization, 1.0),
            ("temperature_celsius", torch.cuda.temperature, 1.0),
            ("power_watts", torch.cuda.power_draw, 1e-3),
        ):
            with suppress(pynvml.NVMLError, RuntimeError):  # Partitioned and virtual cards lack some sensors.
                readings[name] = read(device) * scale
        return readings


def _gpus_in_use() -> list[int]:
    """By the allocator's own counts. To ask for the current device would set up CUDA, and this thread has its own."""
    if not torch.cuda.is_initialized():
        return []
    return [index for index in range(torch.cuda.device_count()) if torch.cuda.max_memory_reserved(index)]
