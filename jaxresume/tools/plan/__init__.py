"""Compile a config's train step for TPUs or GPUs, without having any."""
