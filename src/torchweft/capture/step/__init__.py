"""`compile_step`: a whole training step, traced by running it, and guarded against going stale."""
