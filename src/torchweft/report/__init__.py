"""What Weft tells its users about a compilation."""
