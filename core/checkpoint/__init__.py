"""Checkpoint files, and the way state gets into and out of them."""
