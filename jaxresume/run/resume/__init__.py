"""Decide how a launch goes on with a run, and carry that out."""
