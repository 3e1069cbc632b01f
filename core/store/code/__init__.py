"""The record of which code ran, and its copy in the run folder."""
