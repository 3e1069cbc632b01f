"""An attempt's checkpoints: copying, writing, restoring and pruning them."""
