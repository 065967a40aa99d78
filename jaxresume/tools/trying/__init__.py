"""Try the model at a kept step: evaluate it, or generate text. This runs the task's code."""
