"""Numba kernels and their launchers."""
