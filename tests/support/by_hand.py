"""Calling a callback without a trainer."""

from collections import defaultdict


def logged_by(callback):
    """The values that the callback logs from now on, by name."""
    points = defaultdict(list)
    callback.log = lambda name, value, *options: points[name].append(float(value))
    return points


def end_step(callback, model, iteration):
    callback.on_training_step_end(model, data_batch=None, output_batch=None, loss_dict=None, iteration=iteration)
