"""Prove afterwards that one kept checkpoint leads to another, by making its steps again."""
