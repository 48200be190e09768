"""`dump_dir`: writes each graph's code before and after, its Programs, its CUDA sources and a page that draws it."""

from __future__ import annotations

import functools
import logging
import os
import threading
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch.distributed
from torch import fx

from fxfuse.failure import warn_once
from fxfuse.kernels.plan import Kernel
from fxfuse.patterns.matcher import Match
from fxfuse.report import page
from fxfuse.report.outline import Outline
from fxfuse.report.report import Report
from fxfuse.runtime import device

log = logging.getLogger("fxfuse.debug.dump")  # the name that users' logging configurations know

_lock = threading.Lock()  # a backward graph may be compiled on another thread


class Dump:
    """Made before the rewrite, and written after it. No name of a file holds any of the user's text."""

    def __init__(self, graph: fx.Graph, order: Sequence[fx.Node], matches: Sequence[Match]) -> None:
        self._graph, self._before, self._outline = graph, _code(graph), Outline(order, matches)

    def write(self, root: str, kind: str, report: Report) -> None:
        listings = _listings(report)
        files = {"before.py": self._before, "after.py": _code(self._graph), "report.json": report.to_json()}
        for listing in filter(None, listings):
            files[listing.file] = listing.text + "\n"
            files.update((source.file, source.text) for source in listing.sources)
        try:
            with _lock:
                run, graphs = _run(root, os.getpid())
                name = f"{len(graphs):02}_{kind}"
                graphs.append((name, report.summary))
                files["index.html"] = page.graph_page(name, report, self._outline, listings)
                (run / name).mkdir(parents=True)
                for file, text in files.items():
                    (run / name / file).write_text(text, encoding="utf-8", errors="backslashreplace")
                (run / "index.html").write_text(page.run_page(run.name, graphs), encoding="utf-8")
        except OSError as error:
            warn_once(f"dumps cannot be written to {root} ({error.strerror})")
        else:
            log.info("wrote %s", run / name / "index.html")


@functools.cache
def _run(root: str, process: int) -> tuple[Path, list[tuple[str, str]]]:
    """A new folder for this process, so that it meets no other rank's files and none of an earlier run."""
    distributed = torch.distributed.is_available() and torch.distributed.is_initialized()
    variable = os.environ.get("RANK", "")
    rank = torch.distributed.get_rank() if distributed else int(variable) if variable.isdecimal() else 0
    return Path(root, f"{time.strftime('%Y%m%d-%H%M%S')}_rank{rank}_pid{process}"), []


def _code(graph: fx.Graph) -> str:
    # Comments quote the user's lines, and Python would end one at a carriage return.
    body = graph.python_code("self", verbose=True, include_stride=True).src.replace("\r", " ")
    return f"import torch\n\n\n{body.strip()}\n"


def _listings(report: Report) -> list[page.Listing | None]:
    """For each entry. The Program of a region that was declined has no sources."""
    jobs = list(dict.fromkeys((kernel, entry.gpu.architecture) for entry in report.regions for kernel in entry.kernels))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        compiled = dict(zip(jobs, pool.map(lambda job: _compile(*job), jobs), strict=True))
    distinct: dict[object, page.Listing] = {}
    for entry in report.regions:
        if entry.program is not None and (entry.program, entry.kernels) not in distinct:
            stem, sources = f"program_{len(distinct)}", []
            for stage, kernel in enumerate(entry.kernels):
                note, output = compiled[kernel, entry.gpu.architecture]
                comments = "".join(f"// {line}\n" for line in (note, *output.splitlines()))
                sources.append(page.Source(f"{stem}_{stage}_{kernel.name}.cu", f"{comments}\n{kernel.source}", note))
            listing = page.Listing(len(distinct), f"{stem}.txt", str(entry.program), tuple(sources))
            distinct[entry.program, entry.kernels] = listing
    return [distinct.get((entry.program, entry.kernels)) for entry in report.regions]


def _compile(kernel: Kernel, architecture: str) -> tuple[str, str]:
    """A line about the kernel, and all that the compiler said. A kernel that has run comes from the cache."""
    if missing := device.unavailable():
        return f"not compiled: {missing}", ""
    from fxfuse.runtime import compiler  # it needs NVRTC

    try:
        binary = compiler.build(kernel, architecture)
    except compiler.CompileError as error:
        return f"{architecture}: it does not compile", str(error)
    return f"{architecture}: {binary.registers} registers, {binary.spill_bytes} bytes spilled", binary.report
