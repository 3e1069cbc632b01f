# The public names. Type checkers read this file, and so does lazy-loader when `milepost` is imported.
# It takes only relative imports and ignores `as`, so a name must be the same here as in its module.

from ._start import start as start
from .adapters.attaching import attach as attach
from .analysis.figures.plots import plot as plot
from .analysis.reading.runs import open as open
from .core.checkpoint.checkpointer import Checkpointer as Checkpointer
from .core.checkpoint.decode import load_checkpoint as load_checkpoint
from .core.checkpoint.scattered import sharded_init as sharded_init
from .core.checkpoint.values import Values as Values
from .core.errors import MilepostError as MilepostError
from .core.errors import UsageError as UsageError
from .core.media.histogram import Histogram as Histogram
from .core.media.image import Image as Image
from .core.media.medium import Text as Text
from .core.methods.flow import FlowMatching as FlowMatching
from .core.methods.generative import GenerativeConfig as GenerativeConfig
from .core.methods.generative import GenerativeMethod as GenerativeMethod
from .core.methods.meanflow import MeanFlow as MeanFlow
from .core.methods.scm import SCM as SCM
from .core.methods.student import StudentConfig as StudentConfig
from .core.methods.student import StudentMethod as StudentMethod
from .core.run.batches.batches import Batches as Batches
from .core.run.guard import Guard as Guard
from .core.training.callbacks.ct_schedule import CTScheduleCallback as CTScheduleCallback
from .core.training.callbacks.early_stopping import EarlyStopping as EarlyStopping
from .core.training.callbacks.ema import EMACallback as EMACallback
from .core.training.callbacks.forced_weight_norm import ForcedWeightNormCallback as ForcedWeightNormCallback
from .core.training.callbacks.grad_clip import GradClipCallback as GradClipCallback
from .core.training.config import MethodConfig as MethodConfig
from .core.training.hooks.callback import Callback as Callback
from .core.training.hooks.callback_dict import CallbackDict as CallbackDict
from .core.training.method import Method as Method
from .experiments.generative import GenerativeExperiment as GenerativeExperiment
from .experiments.launch.experiment import Experiment as Experiment
from .observers.gpu_stats import GPUStatsCallback as GPUStatsCallback
from .observers.layer_probe import LayerNormsProbe as LayerNormsProbe
from .observers.outlets.forwarding.callbacks import TensorBoardCallback as TensorBoardCallback
from .observers.outlets.forwarding.callbacks import WandbCallback as WandbCallback
from .observers.outlets.sacred.tracking import track as track
from .observers.outlets.trainer import Trainer as Trainer
from .observers.param_count import ParamCountCallback as ParamCountCallback
from .observers.profiler import TrainProfilerCallback as TrainProfilerCallback
from .observers.progress import ProgressCallback as ProgressCallback
from .observers.samples import SampleQualityCallback as SampleQualityCallback

__version__: str
