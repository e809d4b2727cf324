"""Fused kernels for CUDA and Metal, printed as C++."""
