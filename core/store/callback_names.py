"""The name under which a built-in callback is stored: `milepost.NAME`, wherever its module lies.

A resume compares a config as text, so a name that told the module would tie every stored run to the folders.
The tables are text too: `core` cannot import `observers`, and a stored name must be judged without importing it.
"""

import re
from collections.abc import Mapping
from typing import Any

# Each built-in callback, and the module that defines it now.
BUILT_IN_CALLBACKS = {
    "milepost.CTScheduleCallback": "milepost.core.training.callbacks.ct_schedule",
    "milepost.EMACallback": "milepost.core.training.callbacks.ema",
    "milepost.EarlyStopping": "milepost.core.training.callbacks.early_stopping",
    "milepost.ForcedWeightNormCallback": "milepost.core.training.callbacks.forced_weight_norm",
    "milepost.GPUStatsCallback": "milepost.observers.gpu_stats",
    "milepost.GradClipCallback": "milepost.core.training.callbacks.grad_clip",
    "milepost.LayerNormsProbe": "milepost.observers.layer_probe",
    "milepost.ParamCountCallback": "milepost.observers.param_count",
    "milepost.ProgressCallback": "milepost.observers.progress",
    "milepost.SampleQualityCallback": "milepost.observers.samples",
    "milepost.TensorBoardCallback": "milepost.observers.outlets.forwarding.callbacks",
    "milepost.TrainProfilerCallback": "milepost.observers.profiler",
    "milepost.WandbCallback": "milepost.observers.outlets.forwarding.callbacks",
}

# The modules by which format 1 named them. This is history: it stays as it is when a module moves.
_FORMAT_1_CALLBACKS = {
    "milepost.CTScheduleCallback": "milepost.core.callbacks.ct_schedule",
    "milepost.EMACallback": "milepost.core.callbacks.ema",
    "milepost.EarlyStopping": "milepost.core.callbacks.early_stopping",
    "milepost.ForcedWeightNormCallback": "milepost.core.callbacks.forced_weight_norm",
    "milepost.GPUStatsCallback": "milepost.observers.gpu_stats",
    "milepost.GradClipCallback": "milepost.core.callbacks.grad_clip",
    "milepost.LayerNormsProbe": "milepost.observers.layer_probe",
    "milepost.ParamCountCallback": "milepost.observers.param_count",
    "milepost.ProgressCallback": "milepost.observers.progress",
    "milepost.SampleQualityCallback": "milepost.observers.samples",
    "milepost.TensorBoardCallback": "milepost.observers.forwarding.callbacks",
    "milepost.TrainProfilerCallback": "milepost.observers.profiler",
    "milepost.WandbCallback": "milepost.observers.forwarding.callbacks",
}

# A dotted name that is the whole text, or that Python has put into an object's: `<NAME object>`, `<class 'NAME'>`.
_NAME = re.compile(r"^milepost[\w.:]+\Z|(?<=<)milepost[\w.]+|(?<=<class ')milepost[\w.]+")


def stored_name(text: str) -> str:
    """`milepost.NAME` for any present spelling of a built-in callback. Other text stays as it is."""
    return _respelt(text, BUILT_IN_CALLBACKS)


def migrate_names(value: Any) -> Any:
    """A stored config, or a part of it, with the built-in callbacks named as they are stored now.

    Every value is looked at, since a loop of one's own may keep a class under any key. The format's version is not,
    since a checkpoint's did not change with the names.
    """
    if type(value) is dict:
        return {key: migrate_names(item) for key, item in value.items()}
    if type(value) is list:
        return [migrate_names(item) for item in value]
    if type(value) is str:
        return _respelt(value, _FORMAT_1_CALLBACKS)
    return value


def _respelt(text: str, modules: Mapping[str, str]) -> str:
    if "milepost" not in text:  # Nearly every text of a config, and `ls` reads thousands of those.
        return text

    def respell(match: re.Match[str]) -> str:
        module, _, attribute = match[0].replace(":", ".").rpartition(".")
        name = f"milepost.{attribute}"
        if name in modules and module in ("milepost", modules[name]):
            return name
        return match[0]

    return _NAME.sub(respell, text)
