"""Rewrites of the ATen graph."""
