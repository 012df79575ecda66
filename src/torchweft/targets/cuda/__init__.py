"""Kernels as Triton. Only the code that this generates imports Triton."""
