"""Where a test runs, and how it holds a fused function against eager PyTorch."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Target:
    device: str
    options: dict
