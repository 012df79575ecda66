"""Options, errors, traces and the private PyTorch names that Weft uses."""
