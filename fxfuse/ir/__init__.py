"""The Program: what a fused region computes. This package knows neither FX nor CUDA."""
