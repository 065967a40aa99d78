"""Parts that the built-in language models share."""
