"""The training loop, and what it drives in each step."""
