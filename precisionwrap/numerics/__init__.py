"""Noise, rounding and update kernels: pure functions of tensors."""
