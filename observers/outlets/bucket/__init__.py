"""Keeping runs in object storage, and getting them back (docs/clusters.md)."""
