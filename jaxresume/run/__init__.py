"""`Run`: attempts, triggers, signals and history."""
