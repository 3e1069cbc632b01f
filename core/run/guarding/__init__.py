"""The guard: it watches one curve, and goes back when a value is bad."""
