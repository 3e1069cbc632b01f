"""Checkpoints and EMA snapshots as files, which can be checked and held without torch."""
