"""Prove on a user's own config that a resume is exact, by stopping it in earnest."""
