"""Turns a step into one that runs without its Python.

`saving` makes dry runs of the step (`dry_run`), in which the numbers that vary are stand-ins that
note the arithmetic done on them (`numbers`). `program` compiles the tape. `writer` and `host`
assemble it.
"""
