"""What `backend.py` needs to take a graph from Dynamo."""
