"""Prove on a user's own config that a resume is exact, by killing a short run with real signals."""
