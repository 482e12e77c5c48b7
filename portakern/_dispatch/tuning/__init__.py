"""Tries kernels on the device that is present, for being right and for being fast."""
