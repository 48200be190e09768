"""Writes a model and its fused kernels as one Python file that needs only PyTorch, nvcc and ninja."""
