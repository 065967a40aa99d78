"""When to save, saving in the background, and what is kept."""
