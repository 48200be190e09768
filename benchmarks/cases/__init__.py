"""All the cases, one module for each group."""

from __future__ import annotations

import fnmatch
from collections.abc import Sequence

from benchmarks.case import Case
from benchmarks.cases import (
    batches,
    blocks,
    experts,
    family,
    floor,
    founding,
    models,
    quantised,
    searches,
    small,
    transformers,
)

_GROUPS = (founding, blocks, models, transformers, experts, batches, searches, quantised, family, floor, small)
CASES = {case.name: case for group in _GROUPS for case in group.cases()}


def select(patterns: Sequence[str]) -> list[Case]:
    """The cases that any pattern names, or all of them. A pattern is a run of whole parts of a name, with wildcards."""
    chosen: set[str] = set()
    for pattern in patterns or ["*"]:
        names = {name for name in CASES if fnmatch.fnmatchcase(f"/{name}/", f"*/{pattern}/*")}
        if not names:
            raise ValueError(f"no case matches {pattern!r}; --list shows them all")
        chosen |= names
    return [case for name, case in CASES.items() if name in chosen]
