"""Records what a function does to fake tensors as a functional ATen graph."""
