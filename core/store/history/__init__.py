"""Copies of a branch's history: in a fork, and in an exported checkpoint."""
