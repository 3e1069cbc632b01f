"""Readings of the process's memory and of its GPU."""

from contextlib import suppress
from typing import Any

import psutil
import torch

from milepost.core.notices import logger
from milepost.core.ranks.group import place
from milepost.core.training.config import PositiveInt
from milepost.core.training.hooks.periodic import PeriodicCallback
from milepost.core.training.hooks.settings import checked

_GIB = 2**30


class GPUStatsCallback(PeriodicCallback):
    """Logs process memory under `system/`; on a GPU also its memory, utilisation, temperature and power.

    The last three need the `gpu` extra. Peaks are those since the process began. `latest` holds the last readings.
    Among several ranks each curve is their mean, and has a `_min` and a `_max` beside it.
    """

    _keeps_generators = True

    @checked
    def __init__(self, every_n: PositiveInt | None = None) -> None:
        super().__init__(every_n)
        self.latest: dict[str, float] = {}
        self._has_sensors = True

    def on_training_step_end(
        self, model: Any, data_batch: Any = None, output_batch: Any = None, loss_dict: Any = None, iteration: int = 0
    ) -> None:
        if not self._due(iteration):
            return
        readings = {"process_memory_gib": psutil.Process().memory_info().rss / _GIB}
        device = next((parameter.device for parameter in model.net.parameters()), None)
        if device is not None and device.type == "cuda":
            readings["gpu_memory_gib"] = torch.cuda.memory_allocated(device) / _GIB
            readings["gpu_peak_memory_gib"] = torch.cuda.max_memory_allocated(device) / _GIB
            readings["gpu_reserved_memory_gib"] = torch.cuda.memory_reserved(device) / _GIB
            readings |= self._read_sensors(device)
        self.latest = {f"system/{name}": value for name, value in readings.items()}
        self.log_dict(self.latest)
        for extreme in ("min", "max") if place()[1] > 1 else ():
            self.log_dict({f"{name}_{extreme}": value for name, value in self.latest.items()}, reduce_fx=extreme)

    def _read_sensors(self, device: torch.device) -> dict[str, float]:
        readings: dict[str, float] = {}
        if not self._has_sensors:
            return readings
        try:
            import pynvml
        except ImportError:
            self._has_sensors = False
            logger.info("GPU utilisation, temperature and power are not logged. To get them: pip install nvidia-ml-py")
            return readings
        # torch's wrappers find the card behind CUDA_VISIBLE_DEVICES, which NVML's own indices ignore.
        for name, read, scale in (
            ("gpu_utilization_percent", torch.cuda.utilization, 1.0),
            ("gpu_temperature_celsius", torch.cuda.temperature, 1.0),
            ("gpu_power_watts", torch.cuda.power_draw, 1e-3),
        ):
            with suppress(pynvml.NVMLError, RuntimeError):  # Partitioned and virtual cards lack some sensors.
                readings[name] = read(device) * scale
        return readings
