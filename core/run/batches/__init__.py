"""Batches that resume at any position."""
