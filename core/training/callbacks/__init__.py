"""The callbacks that steer training."""
