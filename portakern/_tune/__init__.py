"""Checks and times the candidates for each kind of call, for `portakern tune`."""
