"""Turns a step into one that runs without its Python.

`trace` runs the step on fake tensors and undoes it. The numbers that vary are then proxies that
note the arithmetic done on them (`numbers`). `writer` and `host` assemble the saved step.
"""
