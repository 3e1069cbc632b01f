"""Milepost: checkpoint-centric experiment tracking for PyTorch.

The names below are imported on first use, so that reading curves never pays for importing torch.
"""

import warnings
from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from milepost._start import start
    from milepost.analysis.figures.plots import plot
    from milepost.analysis.reading.runs import open_runs as open
    from milepost.core.checkpoint.checkpointer import Checkpointer
    from milepost.core.checkpoint.decode import load_checkpoint
    from milepost.core.errors import MilepostError, UsageError
    from milepost.core.run.batches.batches import Batches
    from milepost.core.training.callbacks.ct_schedule import CTScheduleCallback
    from milepost.core.training.callbacks.early_stopping import EarlyStopping
    from milepost.core.training.callbacks.ema import EMACallback
    from milepost.core.training.callbacks.forced_weight_norm import ForcedWeightNormCallback
    from milepost.core.training.callbacks.grad_clip import GradClipCallback
    from milepost.core.training.config import MethodConfig
    from milepost.core.training.hooks.callback import Callback
    from milepost.core.training.hooks.callback_dict import CallbackDict
    from milepost.core.training.method import Method
    from milepost.core.training.trainer import Trainer
    from milepost.experiments.launch.experiment import Experiment
    from milepost.observers.gpu_stats import GPUStatsCallback
    from milepost.observers.layer_probe import LayerNormsProbe
    from milepost.observers.outlets.forwarding.callbacks import TensorBoardCallback, WandbCallback
    from milepost.observers.outlets.sacred.tracking import track
    from milepost.observers.param_count import ParamCountCallback
    from milepost.observers.profiler import TrainProfilerCallback
    from milepost.observers.progress import ProgressCallback
    from milepost.observers.samples import SampleQualityCallback

__version__ = "0.1.0"

# Sacred's import of pkg_resources warns about something that no user can mend.
warnings.filterwarnings("ignore", message="pkg_resources is deprecated", module="sacred")

_HOMES = {
    "Batches": "core.run.batches.batches",
    "CTScheduleCallback": "core.training.callbacks.ct_schedule",
    "Callback": "core.training.hooks.callback",
    "CallbackDict": "core.training.hooks.callback_dict",
    "Checkpointer": "core.checkpoint.checkpointer",
    "EMACallback": "core.training.callbacks.ema",
    "EarlyStopping": "core.training.callbacks.early_stopping",
    "Experiment": "experiments.launch.experiment",
    "ForcedWeightNormCallback": "core.training.callbacks.forced_weight_norm",
    "GPUStatsCallback": "observers.gpu_stats",
    "GradClipCallback": "core.training.callbacks.grad_clip",
    "LayerNormsProbe": "observers.layer_probe",
    "Method": "core.training.method",
    "MethodConfig": "core.training.config",
    "MilepostError": "core.errors",
    "ParamCountCallback": "observers.param_count",
    "ProgressCallback": "observers.progress",
    "SampleQualityCallback": "observers.samples",
    "TensorBoardCallback": "observers.outlets.forwarding.callbacks",
    "TrainProfilerCallback": "observers.profiler",
    "Trainer": "core.training.trainer",
    "UsageError": "core.errors",
    "WandbCallback": "observers.outlets.forwarding.callbacks",
    "load_checkpoint": "core.checkpoint.decode",
    "open": "analysis.reading.runs:open_runs",
    "plot": "analysis.figures.plots",
    "start": "_start",
    "track": "observers.outlets.sacred.tracking",
}

__all__ = [
    "Batches",
    "CTScheduleCallback",
    "Callback",
    "CallbackDict",
    "Checkpointer",
    "EMACallback",
    "EarlyStopping",
    "Experiment",
    "ForcedWeightNormCallback",
    "GPUStatsCallback",
    "GradClipCallback",
    "LayerNormsProbe",
    "Method",
    "MethodConfig",
    "MilepostError",
    "ParamCountCallback",
    "ProgressCallback",
    "SampleQualityCallback",
    "TensorBoardCallback",
    "TrainProfilerCallback",
    "Trainer",
    "UsageError",
    "WandbCallback",
    "load_checkpoint",
    "open",
    "plot",
    "start",
    "track",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'milepost' has no attribute {name!r}")
    module, _, attribute = _HOMES[name].partition(":")
    value = globals()[name] = getattr(import_module(f"milepost.{module}"), attribute or name)
    return value


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
