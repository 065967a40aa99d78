"""Turn text into a token store, in a way that survives a kill."""
