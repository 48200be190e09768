"""fxfuse's options: from `torch.compile(options=...)`, else from `FXFUSE_*` variables, else the defaults."""

from __future__ import annotations

import difflib
import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

_CHOICES: dict[str, tuple[Any, ...]] = {
    "executor": ("auto", "reference"),
    "force": (False, True),
    "fp32": ("split", "native"),
    "memory": ("default", "low"),
    "verify": (False, True),
}
_NAMES = (*_CHOICES, "disable", "dump_dir")
VARIABLES = tuple(f"FXFUSE_{name.upper()}" for name in (*_NAMES, "cache_dir", "portable"))
_BOOLEANS = {"1": True, "true": True, "yes": True, "on": True, "0": False, "false": False, "no": False, "off": False}


@dataclass(frozen=True)
class Options:
    executor: str = "auto"  # "reference" rewrites on any device, and interprets each Program in PyTorch
    force: bool = False  # fuse every legal region, even where it does not pay
    fp32: str = "split"  # "native" leaves float32 products to cuBLAS, unless PyTorch allows TF32
    memory: str = "default"  # "low" never lets a training head hold all its logits
    verify: bool = False  # hold every fused call against the reference
    dump_dir: str | None = None  # an absolute path, under which each graph is written out
    disable: tuple[str, ...] = ()  # the names of passes


def parse(
    given: Mapping[str, Any] | None, others: Collection[str] = (), passes: Collection[str] = ()
) -> tuple[Options, dict[str, Any]]:
    """Sorts options into ours and those that `others` names. Any other key is an error.

    `passes` are the names that `disable` may hold.
    """
    if not isinstance(given, Mapping | None):
        raise ValueError(f"options must be a dict, not {given!r}")
    for key in given or ():
        if not isinstance(key, str):
            raise ValueError(f"an option's name must be a string, not {key!r}")
    given = {key.replace("-", "_"): value for key, value in (given or {}).items()}
    for key in given:
        if key not in _NAMES and key not in others:
            close = difflib.get_close_matches(key, _NAMES, 1) or difflib.get_close_matches(key, [*others], 1)
            hint = f" Did you mean {close[0]!r}?" if close else ""
            known = ", ".join(_NAMES) + " and Inductor's options" * bool(others)
            raise ValueError(f"unknown option {key!r}.{hint} fxfuse takes {known}")
    ours: dict[str, Any] = {}
    for key, choices in _CHOICES.items():
        variable = f"FXFUSE_{key.upper()}"
        if key in given:
            where, value = f"option {key!r}", given.pop(key)
        elif text := os.environ.get(variable):
            where, value = variable, _BOOLEANS.get(text.lower(), text) if True in choices else text
        else:
            continue
        if value not in choices:
            raise ValueError(f"{where} must be {' or '.join(map(repr, choices))}, not {value!r}")
        ours[key] = choices[choices.index(value)]
    if "disable" in given:
        ours["disable"] = _names("option 'disable'", given.pop("disable"), passes)
    else:
        ours["disable"] = _names("FXFUSE_DISABLE", os.environ.get("FXFUSE_DISABLE"), passes)
    return Options(**ours, dump_dir=_folder(given.pop("dump_dir", os.environ.get("FXFUSE_DUMP_DIR")))), given


def _names(where: str, value: object, passes: Collection[str]) -> tuple[str, ...]:
    """In one order, so that equal sets share their entries in Inductor's cache."""
    if value is None or isinstance(value, str):
        value = [name.strip() for name in (value or "").split(",") if name.strip()]
    if not isinstance(value, list | tuple | set | frozenset) or not all(isinstance(name, str) for name in value):
        raise ValueError(f"{where} must be a list of the names of passes, not {value!r}")
    for name in value:
        if name not in passes:
            hint = "".join(f" Did you mean {close!r}?" for close in difflib.get_close_matches(name, [*passes], 1))
            raise ValueError(f"{where} names an unknown pass, {name!r}.{hint} The passes are {', '.join(passes)}")
    return tuple(sorted(set(value)))


def _folder(path: object) -> str | None:
    """Absolute, because the backward is compiled later, when the working directory may be another."""
    if path is not None and not isinstance(path, str | os.PathLike):
        raise ValueError(f"option 'dump_dir' must be a path or None, not {path!r}")
    return os.path.abspath(os.path.expanduser(path)) if path else None
