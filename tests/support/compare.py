"""Bit-for-bit comparisons of runs and of state."""

import re

import numpy as np
import torch

import milepost

_TIMINGS = re.compile(r"dt|tok/s|SPS|\w+_(runtime|per_second|preparation_time)")  # The examples', and Transformers'.
_NO_STATE = re.compile("/log history/readings/|/place/watch/")  # The clock's, and what only a guarded run has.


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
    found = leaves({name: state[name] for name in groups or state})
    return {path: leaf for path, leaf in found.items() if not _NO_STATE.search(path)}


def curves(run, but=()):
    names = [name for name in run.metrics if not name.startswith(("profiler/", "system/", *but))]
    names = [name for name in names if not _TIMINGS.fullmatch(name)]
    return {name: (run.curve(name).steps.tolist(), run.curve(name).values.tobytes()) for name in names}


def differing(one, other):
    return sorted(key for key in one.keys() | other.keys() if one.get(key) != other.get(key))


def assert_same_run(run, unbroken):
    assert curves(unbroken), "there is nothing to compare"
    assert not (names := differing(curves(run), curves(unbroken))), names
    assert run.checkpoints[-1].step == unbroken.checkpoints[-1].step
    assert not (paths := differing(final_state(run), final_state(unbroken))), paths
