"""The MongoDB mirror of run folders (docs/mongodb.md). Nothing here imports torch."""
