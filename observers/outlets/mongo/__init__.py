"""The MongoDB mirror of run folders (docs/how-to/mongodb.md). Nothing here imports torch."""
