"""The kernel cache: one file for each key, safe for many processes, and disposable.

An entry is published by an atomic rename, and starts with its own digest, so a damaged one reads as missing.
"""

from __future__ import annotations

import hashlib
import os
import tempfile
from pathlib import Path

from fxfuse.failure import warn_once

_DIGEST_BYTES = 32


def directory() -> Path:
    if chosen := os.environ.get("FXFUSE_CACHE_DIR"):
        return Path(chosen)
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "fxfuse"


def entries() -> list[Path]:
    return sorted(directory().glob("*.kernel"))


def read(key: str) -> bytes | None:
    try:
        content = _path(key).read_bytes()
    except OSError:
        return None
    digest, payload = content[:_DIGEST_BYTES], content[_DIGEST_BYTES:]
    return payload if hashlib.sha256(payload).digest() == digest else None


def write(key: str, payload: bytes) -> None:
    """A folder that is full, or cannot be written, is only a warning."""
    try:
        directory().mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=directory()) as folder:
            draft = Path(folder, "draft")
            draft.write_bytes(hashlib.sha256(payload).digest() + payload)
            draft.replace(_path(key))
    except OSError as error:
        warn_once(
            f"the kernel cache in {directory()} cannot be written ({error.strerror}), so every process compiles its "
            "kernels again. Set FXFUSE_CACHE_DIR to a folder that can."
        )


def _path(key: str) -> Path:
    return directory() / f"{hashlib.sha256(key.encode()).hexdigest()}.kernel"
