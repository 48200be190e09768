"""A model file in KernelBench's convention: a `Model` class, `get_init_inputs()` and `get_inputs()`."""

from __future__ import annotations

import contextlib
import importlib.util
import sys
import traceback
import types
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fxfuse.failure import UsageError

SEED = 0
_REQUIRED = {
    "Model": "a class `Model`",
    "get_init_inputs": "a function `get_init_inputs`, which returns the arguments of Model's constructor",
    "get_inputs": "a function `get_inputs`, which returns the arguments of Model's forward",
}


class ModelFile:
    """Runs the file, as importing it would."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self.source = importlib.util.decode_source(path.read_bytes())
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}") from error
        except (SyntaxError, UnicodeError) as error:
            raise UsageError(f"{path} is not Python source: {error}") from error
        # Dynamo and dataclasses look a class's module up by name.
        self.module = types.ModuleType(f"fxfuse_model_{id(self):x}")
        sys.modules[self.module.__name__] = self.module
        self.module.__file__ = str(path)
        sys.path.append(str(path.resolve().parent))
        with self.blamed("loading it"):
            exec(compile(self.source, str(path), "exec", dont_inherit=True), vars(self.module))
        missing = [what for name, what in _REQUIRED.items() if not callable(getattr(self.module, name, None))]
        if missing:
            raise UsageError(f"{path} lacks {'; and '.join(missing)}")
        if not (isinstance(self.module.Model, type) and issubclass(self.module.Model, nn.Module)):
            raise UsageError(f"{path}: `Model` must be a subclass of torch.nn.Module")

    def instantiate(
        self, device: str, dtype: torch.dtype | None = None, evaluate: bool = False
    ) -> tuple[nn.Module, list[Any]]:
        """The model and its inputs, from a fixed seed. `dtype` is for the floating-point tensors of both."""
        torch.manual_seed(SEED)
        arguments = self._arguments("get_init_inputs")
        with self.blamed("Model(*get_init_inputs())"):
            model = self.module.Model(*arguments).to(device=device, dtype=dtype)
            model = model.eval() if evaluate else model
        with self.blamed(f"moving its inputs to {device}"):
            return model, copied(self._arguments("get_inputs"), dtype, device)

    @contextlib.contextmanager
    def blamed(self, step: str) -> Iterator[None]:
        """Turns a failure of the file's own code into a message that points at its line."""
        try:
            yield
        except UsageError:
            raise
        except (Exception, SystemExit) as error:
            frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(self.path)]
            where = f"{self.path}:{frames[-1].lineno}" if frames else self.path
            cause = str(error).strip().split("\n\n")[0]
            if isinstance(error, SystemExit):
                raise UsageError(f"{where}: {step} called sys.exit({error.code!r})") from error
            raise UsageError(f"{where}: {step} failed with {type(error).__name__}: {cause}") from error

    def _arguments(self, function: str) -> list[Any]:
        with self.blamed(f"{function}()"):
            arguments = getattr(self.module, function)()
        if not isinstance(arguments, list | tuple):
            raise UsageError(f"{self.path}: {function}() must return a list, not {type(arguments).__name__}")
        return list(arguments)


def copied(inputs: Any, floats: torch.dtype | None = None, device: str | None = None) -> Any:
    """A copy of every tensor in some lists, tuples and dicts, with the floating-point ones cast to `floats`."""
    if isinstance(inputs, Tensor):
        return inputs.to(device=device, dtype=floats if inputs.is_floating_point() else None, copy=True)
    if type(inputs) is dict:
        return {key: copied(item, floats, device) for key, item in inputs.items()}
    if type(inputs) in (list, tuple):
        return type(inputs)(copied(item, floats, device) for item in inputs)
    return inputs
