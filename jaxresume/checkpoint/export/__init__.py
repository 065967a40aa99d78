"""Write what was read from a checkpoint in another format."""
