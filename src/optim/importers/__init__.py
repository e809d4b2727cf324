"""Reads the optimizer state that other libraries have saved."""
