"""Kernels as C with explicit vectors."""
