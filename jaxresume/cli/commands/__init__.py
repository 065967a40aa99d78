"""The commands, by subject. Each imports what it needs when it runs, so that `--help` is quick."""
