"""How fxfuse says that it failed. The user's model runs on regardless."""

from __future__ import annotations

import functools
import warnings


class FxfuseWarning(UserWarning):
    """Something of ours failed, and the result came from Inductor or from PyTorch instead."""


class VerificationError(RuntimeError):
    """With `verify=True`, a region's result differs from the reference by more than rounding explains."""


class UsageError(Exception):
    """A command cannot do what was asked of it. The message is all that its user needs to see."""


@functools.cache
def warn_once(message: str) -> None:
    warnings.warn(f"fxfuse: {message}", FxfuseWarning, stacklevel=2)
