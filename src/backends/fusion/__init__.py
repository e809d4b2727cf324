"""Turns a kernel's function into a straight-line program that the code generators share."""
