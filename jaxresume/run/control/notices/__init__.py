"""Hear that the machine is about to be taken away: from its cloud, or from a file."""
