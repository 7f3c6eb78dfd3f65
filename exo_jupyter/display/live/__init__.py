"""Displays that update while work goes on, in a notebook or on a terminal."""
