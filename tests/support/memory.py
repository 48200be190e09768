"""Counts the memory that an operator would hold on an H100, by running it on tensors that have none."""

import weakref

import torch
from torch import fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fxfuse.ir import reference
from fxfuse.ir.program import parse
from fxfuse.kernels.planner import plan
from fxfuse.kernels.target import H100, Layout


def allocate_as_kernels(inputs, sizes, text):
    """Stands in for an executor: it allocates a call's results and its workspace, and computes nothing."""
    program = parse(text)
    program.check_inputs(inputs, sizes)
    results = reference.allocate(program, sizes, inputs[0].device)
    inputs[0].new_empty(plan(program, [*map(Layout.of, inputs)], sizes, H100).workspace_bytes, dtype=torch.uint8)
    return results


def peak_mib(function, call):
    """Of `function` on the arguments of a node, with its results and without its inputs."""
    examples = fx.map_arg(call.args, lambda node: node.meta["val"])
    arguments = fx.node.map_aggregate(examples, lambda x: _on_meta(x) if isinstance(x, torch.Tensor) else x)
    with _Counter() as counter:
        function(*arguments)
    return counter.peak / 2**20


def _on_meta(x):
    return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta")


class _Counter(TorchDispatchMode):
    held = peak = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        given = [x.untyped_storage() for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        for storage in (x.untyped_storage() for x in tree_leaves(result)):
            if not any(storage is old for old in given):
                self._add(storage.nbytes())
                weakref.finalize(storage, self._add, -storage.nbytes())
        return result

    def _add(self, size):
        self.held += size
        self.peak = max(self.peak, self.held)
