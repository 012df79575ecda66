"""The front doors: tracing, and the autograd node."""
