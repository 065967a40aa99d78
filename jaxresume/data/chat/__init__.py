"""Chat templates: loading them, running them, and finding the assistant's part of their text."""
