"""Verifying, repairing and cleaning run folders."""
