"""What can be asked of a run from outside it."""
