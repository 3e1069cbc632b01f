"""Batches that resume at any position: those of `Batches`, and those of a script's own loader."""
