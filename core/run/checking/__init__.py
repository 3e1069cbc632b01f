"""Checking a resume: fingerprints of the state, and the verdict on re-executed steps."""
