"""What a callback is, how it is built from the config, and how it is called."""
