"""`milepost board`: Omniboard on a mirror of the root (docs/how-to/mongodb.md). Nothing here imports torch."""
