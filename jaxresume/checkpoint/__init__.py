"""Write, check, restore and prune checkpoints."""
