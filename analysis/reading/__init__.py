"""Runs and their curves, from a folder or from MongoDB."""
