"""Pass steps and evaluations on to whoever watches the run."""
