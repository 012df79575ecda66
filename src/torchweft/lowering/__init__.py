"""ATen operators as stages of the loop IR, one file per operator family."""
