"""Random programs, and their comparison with eager. `python -m programs --help` runs them."""
