"""Bit-for-bit comparisons of runs and of state."""

import numpy as np
import torch

import milepost


def leaves(value, path=""):
    """Nested state as a flat dict in which tensors and arrays are their bytes."""
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else enumerate(value)
        return {key: leaf for name, item in items for key, leaf in leaves(item, f"{path}/{name}").items()}
    if isinstance(value, torch.Tensor):
        return {path: (value.dtype, value.shape, value.detach().reshape(-1).view(torch.uint8).numpy().tobytes())}
    return {path: value.tobytes() if isinstance(value, np.ndarray) else repr(value)}


def final_state(run, *groups):
    state = milepost.load_checkpoint(run.checkpoints[-1].path)
    return leaves({name: state[name] for name in groups or state})


def curves(run, but=()):
    timings = ("dt", "tok/s", "SPS")  # Those of the examples.
    names = [name for name in run.metrics if not (name.startswith(("profiler/", "system/", *but)) or name in timings)]
    return {name: (run.curve(name).steps.tolist(), run.curve(name).values.tobytes()) for name in names}


def differing(one, other):
    return sorted(key for key in one.keys() | other.keys() if one.get(key) != other.get(key))


def assert_same_run(run, unbroken):
    assert curves(unbroken), "there is nothing to compare"
    assert differing(curves(run), curves(unbroken)) == []
    assert run.checkpoints[-1].step == unbroken.checkpoints[-1].step
    assert differing(final_state(run), final_state(unbroken)) == []
