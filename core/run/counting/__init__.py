"""Runs whose script has no loop of ours, and whose steps are counted from its calls of `log`."""
