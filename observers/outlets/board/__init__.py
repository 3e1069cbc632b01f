"""`milepost board`: Omniboard on a mirror of the root (docs/mongodb.md). Nothing here imports torch."""
