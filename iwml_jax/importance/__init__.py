"""Kernels, distances between tasks and density ratios, as pure functions of arrays."""
