"""Outlets that forward points and pictures to W&B and TensorBoard."""
