"""Fused kernels for NVIDIA GPUs: compiled by NVRTC, and launched through the CUDA driver."""
