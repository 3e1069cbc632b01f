"""One short Sacred script per method, and the launcher they share."""
