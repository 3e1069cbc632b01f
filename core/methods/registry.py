"""The built-in methods by name, so that a checkpoint can name its method without naming code to import."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from milepost.core.errors import StateError, UsageError, suggest
from milepost.core.methods.consistency import Consistency
from milepost.core.methods.dmd2 import DMD2
from milepost.core.methods.edm import EDM
from milepost.core.methods.fdistill import FDistill
from milepost.core.methods.generative import GenerativeMethod, load_weights
from milepost.core.rng import private_rng

METHODS: dict[str, type[GenerativeMethod]] = {
    "edm": EDM,
    "dmd2": DMD2,
    "consistency": Consistency,
    "fdistill": FDistill,
}
DIFFUSION_MODULES = ("teacher", "fake_score")
_HEUN_STEPS = 18


def generator_from_checkpoint(
    method_name: str, model_config: Mapping[str, Any], weights: Mapping[str, Tensor], module: str = "net"
) -> GenerativeMethod:
    """The method in eval mode with `weights` in its `net`, ready to sample. Its other modules are untrained.

    `module` is where the weights are from. A student's teacher and fake score are diffusion models, and get EDM.
    """
    if method_name not in METHODS:
        raise UsageError(f"{method_name!r} is not a built-in method that draws images.{suggest(method_name, METHODS)}")
    if module in DIFFUSION_MODULES:
        shared = {key: model_config[key] for key in ("net", "guidance_scale") if key in model_config}
        if module != "teacher":
            shared.pop("guidance_scale", None)
        method_name, model_config = "edm", {**shared, "sample_steps": _HEUN_STEPS}
    try:
        with private_rng():
            method = METHODS[method_name](dict(model_config))
    except UsageError as error:
        raise StateError(f"the stored config does not describe a {method_name} model: {error}") from error
    load_weights(method.net, weights, "the stored weights")
    return method.eval()
