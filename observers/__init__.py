"""Callbacks that only watch, and the outlets that carry a run elsewhere."""
