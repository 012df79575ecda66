"""Building, caching, loading and calling a compiled program."""
