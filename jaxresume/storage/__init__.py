"""Files that survive a crash, on a disk or in a bucket, and the lock that keeps one writer."""
