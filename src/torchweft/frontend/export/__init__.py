"""Exports a joint graph that a user can edit, and compiles what they made of it."""
