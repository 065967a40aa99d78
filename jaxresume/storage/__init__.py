"""Files that survive a crash, and the lock that keeps a run to one writer."""
