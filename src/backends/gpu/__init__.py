"""Fused kernels for GPUs. CUDA and Metal share the C++ generator in this package."""
