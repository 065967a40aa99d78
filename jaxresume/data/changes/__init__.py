"""Notice when a data file changes while a run reads it."""
