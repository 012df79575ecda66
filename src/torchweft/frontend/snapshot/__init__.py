"""Undoes a call, its Python included, for `check` and `save`, which must leave no trace."""
