"""Hugging Face's formats, in and out."""
