"""Keeping runs in object storage, and getting them back (docs/how-to/bucket.md)."""
