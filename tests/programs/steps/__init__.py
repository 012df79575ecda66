"""Random training steps with ordinary Python in them, for `compile_step` and `training()`."""
