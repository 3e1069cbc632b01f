"""The recorder: where an attempt's points and artifacts go."""
