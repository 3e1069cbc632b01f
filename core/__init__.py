"""The run store, checkpoints, the run writer and the training core."""
