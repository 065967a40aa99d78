"""Token files that other tools wrote, read in place as one corpus."""
