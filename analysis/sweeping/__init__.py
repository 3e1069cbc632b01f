"""Trying a training command with many settings: `milepost sweep`."""
