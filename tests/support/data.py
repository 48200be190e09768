"""Inputs for tests."""

import torch

# No size is a multiple of a tile, and the product has more than one tile each way.
M, K, N = 150, 72, 264


def linear(dtype=torch.float32, m=M, k=K, n=N):
    """x, weight and bias, all signed, scaled so that the product is of order 1."""
    return [x.to(dtype) for x in (torch.randn(m, k), torch.randn(n, k) / k**0.5, torch.randn(n))]


def on_grid(*shape, dtype=torch.float32):
    """Multiples of 1/8, whose products are exact in float32: even an argmax then has one right answer."""
    return (torch.randn(*shape).mul(4).round().clamp(-16, 16) / 8).to(dtype)
