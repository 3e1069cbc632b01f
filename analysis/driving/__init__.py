"""Launching a user's training command, for the commands that drive one."""
