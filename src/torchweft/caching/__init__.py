"""The cache of programs, which spares a later process the work of compiling.

A stale hit would be a wrong result. So a key is a digest of all that its value was made from, and
whatever holds something that has no stable name is not cached.
"""
