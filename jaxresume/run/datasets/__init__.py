"""A run's data, which is a `Stream` or a pipeline of the user's own, behind one protocol."""
