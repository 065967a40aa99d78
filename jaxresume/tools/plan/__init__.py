"""Compile a config's train step for a TPU slice, without having one."""
