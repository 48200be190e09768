"""Runs the list of passes: decides which are on, contains their failures, and notes what they change."""

from __future__ import annotations

import copy
from collections.abc import Collection, Mapping
from typing import Any

import torch
from torch import fx

from fxfuse.failure import tolerated
from fxfuse.host import config, dynamo, inductor
from fxfuse.options import Options, parse
from fxfuse.passes.caching import fingerprint
from fxfuse.passes.job import Job
from fxfuse.passes.table import NAMES, PASSES, Graph, Pass
from fxfuse.report.report import PassReport

_HOOKS: dict[Graph, str] = {
    "joint": "joint_custom_pre_pass",
    "late joint": "joint_custom_post_pass",
    "final": "post_grad_custom_pre_pass",
}


def parse_options(given: Mapping[str, Any] | None, others: Collection[str] = ()) -> tuple[Options, dict[str, Any]]:
    """`options.parse`, which lies below the passes and so cannot know their names."""
    return parse(given, others, passes=NAMES)


class Pipeline:
    """The passes of one Job. `first` is its first graph, which settles for all of them whether there is a GPU."""

    def __init__(self, job: Job, first: fx.Graph) -> None:
        self.job, self._disabled = job, {*job.options.disable, *job.judge.options.disable}
        self._failed: set[str] = set()
        self._idle = job.judge.uses_kernels and job.judge.gpu is None and not uses_gpu(first)
        if job.report is not None:
            job.report.disabled = tuple(each.name for each in PASSES if self._disabled & {each.name, *each.needs})

    def install(self, patches: dict[str, Any]) -> None:
        """Hangs the passes on the hooks in Inductor's configuration."""
        for kind, hook in _HOOKS.items():
            self._hang(patches, kind, hook)

    def run(self, kind: Graph, graph: fx.Graph) -> None:
        for each in PASSES:
            if each.graph != kind or self._disabled & {each.name, *each.needs}:
                continue
            if self._failed.intersection(each.needs):
                inductor.keep_out_of_cache()
            else:
                self._run(each, graph)

    def _hang(self, patches: dict[str, Any], kind: Graph, hook: str) -> None:
        job, names = self.job, [each.name for each in PASSES if each.graph == kind]
        with tolerated(f"the passes on the {kind} graph are skipped", lambda: self._disabled.update(names)):
            config.hang(
                patches, hook, lambda graph: self.run(kind, graph), lambda: fingerprint(job.options, job.judge.settings)
            )

    def _run(self, each: Pass, graph: fx.Graph) -> None:
        def fail() -> None:
            self._failed.add(each.name)
            inductor.keep_out_of_cache()

        with tolerated(f"the pass {each.name!r} is skipped", fail):
            if self._idle:
                if each.explains:
                    each.run(copy.deepcopy(graph), self.job)
            elif not (each.reorders_sums and config.exacting_option()) and (count := each.run(graph, self.job)):
                change = PassReport(each.name, each.graph, count, each.counts)
                if each.graph != "final":
                    self.job.changes.append(change)
                if self.job.report is not None:
                    self.job.report.note(change)


def uses_gpu(graph: fx.Graph) -> bool:
    results = (node.meta.get("val", dynamo.dynamo_example(node)) for node in graph.nodes)
    return not torch.version.hip and any(isinstance(x, torch.Tensor) and x.is_cuda for x in results)
