"""Runs, their checkpoints and their store, and the trainer. It knows nothing of Sacred or of any mirror."""
