"""From a launch to an attempt: the run's name, its lock, and where it continues."""
