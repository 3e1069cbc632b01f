"""The forward derivative of MeanFlow and sCM, f-distill's weights and Inception's features, on the device."""

import numpy as np
import pytest
import torch
from torch import nn

import milepost
from milepost import SCM, MeanFlow
from milepost.core.methods.fdistill import FDistill
from milepost.observers.inception import Inception
from tests.support.denoisers import image_batch, small_method
from tests.support.fidelity import seeded_weights
from tests.support.on_device import STEPS, Training, through_trainer


@pytest.mark.parametrize("method_class", [MeanFlow, SCM])
def test_a_pass_in_half_precision_has_the_dropout_masks_of_the_tangent(device, method_class):
    method = small_method(method_class, net={"dropout": 0.5, "attn_resolutions": [4]}).to(device)
    layers = [layer for layer in method.net.modules() if isinstance(layer, nn.Dropout)]
    masks = []
    for layer in layers:
        layer.register_forward_hook(lambda _, inputs, output: masks.append((output != 0) | (inputs[0] == 0)))
    batch = {key: value.to(device) for key, value in image_batch().items()}
    with torch.autocast(device.type, torch.bfloat16), Dropouts() as dropouts:
        method.training_step(batch, 1)
    assert dropouts.dtypes == {torch.float32}  # Only CUDA's masks would differ without this.
    for of_tangent, of_pass in zip(masks[: len(layers)], masks[len(layers) :], strict=True):
        assert (of_tangent != of_pass).float().mean() < 0.01  # An input may be 0 in one precision only.


class Dropouts(torch.overrides.TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.dtypes = set()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is nn.functional.dropout:
            self.dtypes.add(args[0].dtype)
        return function(*args, **(kwargs or {}))


@pytest.mark.soak
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    ("method_class", "config"),
    [
        (MeanFlow, {"net": {"type": "unet"}}),
        (SCM, {"net": {"type": "dit"}, "mode": "distillation", "guidance_scale": 2}),
        (FDistill, {"net": {"type": "unet"}, "student_update_freq": 2, "gan_r1_reg_weight": 1}),
    ],
)
def test_steps_repeat_exactly_and_never_wait_for_the_device(tmp_path, method_class, config, precision, torch_settings):
    for name in "ab":
        through_trainer(Training(precision, name=name, root=tmp_path, forbids_waiting=True), method_class, **config)
    first, second = (milepost.open(tmp_path)[name].curve("loss/total_loss").values for name in "ab")
    assert (len(first), np.isfinite(first).all(), first.tolist()) == (STEPS, True, second.tolist())


@pytest.mark.soak
def test_inception_gives_the_features_that_it_gives_on_the_host(device, tmp_path_factory):
    extractor = Inception(f"inception:{seeded_weights(tmp_path_factory)}")
    images = image_batch(2)["real"]
    with extractor.on(device) as extract:
        on_device = extract(images.to(device))
    with extractor.on("cpu") as extract:
        on_host = torch.cat([extract(image[None]) for image in images])
    assert (on_device - on_host).norm() < 2e-5 * on_host.norm()  # TF32 keeps only three digits.
