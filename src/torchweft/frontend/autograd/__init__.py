"""What `compiled.py` needs to make a traced function and its backward one autograd node."""
