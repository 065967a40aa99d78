"""The typed config, and how it is read from YAML and the command line."""
