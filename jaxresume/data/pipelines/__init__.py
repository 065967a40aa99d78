"""Pipelines that the user built: Grain, Hugging Face, torchdata, or any iterator with a state."""
