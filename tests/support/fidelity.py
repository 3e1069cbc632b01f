"""torch-fidelity for the tests, and seeded weights for its Inception. The papers' weights are never fetched."""

import importlib.util
import os
import sys
from unittest import mock

import pytest
import safetensors.torch
import torch

from milepost.observers import inception
from tests.support.processes import PROJECT
from tests.support.shared import made_once

STEM = "64"  # Inception's first pooled features, which cost a twentieth of the last.


def load_fidelity():
    """It is on the path only for this import: torchmetrics would find it there, and ask it for torchvision."""
    with mock.patch.object(sys, "path", [*sys.path, str(PROJECT / ".tools" / "fidelity")]):
        if importlib.util.find_spec("torch_fidelity") is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("no torch-fidelity: `make test` installs it")
        return inception.torch_fidelity()


def seeded_weights(tmp_path_factory):
    """A safetensors file. Convolutions start as He's do, so that the last features still tell images apart."""
    fidelity = load_fidelity()

    def fill(folder):
        class Unloaded(fidelity.FeatureExtractorInceptionV3):
            def load_state_dict(self, state_dict):
                pass

        torch.save({}, folder / "nothing.pth")
        torch.manual_seed(0)
        weights = Unloaded("inception", ["2048"], feature_extractor_weights_path=folder / "nothing.pth").state_dict()
        for name, weight in weights.items():
            if name.endswith("conv.weight"):
                weight.mul_(6**0.5)
        safetensors.torch.save_file(weights, folder / "seeded.safetensors")

    return made_once(tmp_path_factory, "inception", fill) / "seeded.safetensors"
