"""The calls of a W&B script, recorded as a run. `milepost.wandb` gathers them."""
