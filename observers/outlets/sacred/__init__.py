"""Sacred's runs and observers, joined to a run folder."""
