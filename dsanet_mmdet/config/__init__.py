"""Computes the final config from a config, the flags, dataset statistics and the devices, without any I/O."""
