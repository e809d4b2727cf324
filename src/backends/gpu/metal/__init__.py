"""Fused kernels for Apple GPUs, which torch compiles and launches."""
