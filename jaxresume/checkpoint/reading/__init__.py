"""Find a checkpoint, say what it holds, and read its values."""
