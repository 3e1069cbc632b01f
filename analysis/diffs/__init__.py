"""How two runs or two checkpoints differ."""
