"""Fused kernels for any array in the CPU's memory, compiled in-process by LLVM."""
