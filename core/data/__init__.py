"""Data sets and the resumable stream of batches."""
