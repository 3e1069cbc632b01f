"""Turning TensorBoard's logs into runs."""
