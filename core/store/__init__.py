"""Run folders: their records, journals and lineage. Nothing here imports torch."""
