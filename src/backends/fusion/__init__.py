"""Turns a kernel's function into a straight-line program that the CPU and GPU printers share."""
