"""Training methods: each owns its maths and leaves the loop to the trainer."""
