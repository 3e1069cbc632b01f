"""Ways in for the training loops of other frameworks. Each is imported only by a script that has its framework."""
