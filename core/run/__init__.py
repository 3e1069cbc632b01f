"""The run writer, which both the trainer and a user's own loop record through."""
