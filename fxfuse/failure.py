"""How fxfuse says that it failed. The user's model runs on regardless."""

from __future__ import annotations

import contextlib
import functools
import logging
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field


class FxfuseWarning(UserWarning):
    """Something of ours failed, and the result came from Inductor or from PyTorch instead."""


class VerificationError(RuntimeError):
    """With `verify=True`, a region's result differs from the reference by more than rounding explains."""


class UsageError(Exception):
    """A command cannot do what was asked of it. The message is all that its user needs to see."""


@dataclass(frozen=True)
class Topic:
    """A message that counts as given once any message with this name has been."""

    name: str
    message: str = field(compare=False)

    def __str__(self) -> str:
        return self.message


@functools.cache
def warn_once(message: str | Topic) -> None:
    warnings.warn(f"fxfuse: {message}", FxfuseWarning, stacklevel=2)


@contextlib.contextmanager
def tolerated(consequence: str, on_failure: Callable[[], object] = lambda: None) -> Iterator[None]:
    """Turns a failure of ours into a warning. One cause gives one warning, however many things it breaks."""
    try:
        yield
    except FxfuseWarning:  # the user has made our warnings errors
        raise
    except Exception as error:
        logging.getLogger("fxfuse").debug(consequence, exc_info=True)
        on_failure()
        cause = f"{type(error).__name__}: {error}"
        warn_once(Topic(cause, f"{consequence}, because of {cause}"))
