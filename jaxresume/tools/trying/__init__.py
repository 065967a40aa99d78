"""Try the model at a kept step: evaluate it, or let it write. This runs the task's code."""
