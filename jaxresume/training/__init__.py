"""`Task`, the training state and the pure step."""
