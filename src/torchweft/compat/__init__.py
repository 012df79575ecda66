"""Every private PyTorch name that Weft uses, and every difference between its versions."""
