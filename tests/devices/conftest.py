"""These tests use CUDA if there is a GPU, and else run the same bodies on the CPU. `make gpu-check` runs them all."""

from functools import partial

import pytest
import torch


@pytest.fixture
def device():
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


@pytest.fixture
def launch(launch, device):
    return partial(launch, fresh=device.type == "cuda")


@pytest.fixture
def torch_settings(device, monkeypatch):
    """Takes back the switches of the whole process that a test turns."""
    monkeypatch.setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    yield
    torch.use_deterministic_algorithms(False)
    if device.type == "cuda":
        torch.cuda.set_sync_debug_mode("default")
