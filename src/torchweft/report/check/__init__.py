"""Finds the first kernel that goes wrong, by running a call in Weft, in eager and in float64."""
