"""`train --check`: all that a launch could refuse, with no step made and nothing written."""
