"""Ways to run the same training step: precision, recompute and quantisation."""
