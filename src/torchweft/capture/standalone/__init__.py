"""Turns one program of a step into a step that runs without the Python that made it."""
