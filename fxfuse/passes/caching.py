"""What Inductor's caches must know about the passes."""

from __future__ import annotations

import functools
import hashlib
from pathlib import Path
from typing import Any

import torch

from fxfuse.options import Options
from fxfuse.runtime import device
from fxfuse.runtime.settings import Settings


def overrides(options: Options) -> dict[str, Any]:
    """The settings of Inductor that our options overrule."""
    settings: dict[str, Any] = {}
    if options.verify or options.dump_dir:  # on a hit no pass runs, and the key leaves out the names of modules
        settings |= {"fx_graph_cache": False, "fx_graph_remote_cache": False}
    if options.verify:  # a replay would run no check
        settings["triton.cudagraphs"] = False
    return settings


def fingerprint(options: Options, settings: Settings | None = None) -> str:
    """A hash of all that decides what the passes do to a graph, for Inductor's caches."""
    gpus: list[object] = []
    if options.executor != "reference" and torch.cuda.is_initialized() and not torch.version.hip:
        gpus = [device.unavailable(), *map(device.gpu_of, range(torch.cuda.device_count()))]
    return hashlib.sha256(repr((_sources(), options, settings or Settings.now(), gpus)).encode()).hexdigest()


@functools.cache
def _sources() -> str:
    root, digest = Path(__file__).parents[1], hashlib.sha256()
    for path in sorted([*root.rglob("*.py"), *root.rglob("*.cuh")]):
        digest.update(path.relative_to(root).as_posix().encode() + b"\0" + path.read_bytes())
    return digest.hexdigest()
