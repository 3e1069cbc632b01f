"""From a Sacred command line and config files to an opened run."""
