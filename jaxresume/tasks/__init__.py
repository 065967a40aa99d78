"""Built-in models with their losses, and how a task is found by name."""
