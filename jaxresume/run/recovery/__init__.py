"""Recovering from a loss spike: finding it, deciding what to do, and going back."""
