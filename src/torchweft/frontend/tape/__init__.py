"""Runs the user's Python on every call, and defers only its tensor work.

`session` decides what becomes of each call. `tape` holds the deferred ones, `paths` remembers the
tapes that have been seen, and `program` compiles one.
"""
