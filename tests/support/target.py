"""Where a test runs, and how it holds a fused function against eager PyTorch."""

import copy
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from benchmarks.accuracy import WideExperts
from fxfuse.backend import backend
from fxfuse.debug.numerics import check_numerics, relative_error
from fxfuse.explainer import Tracer
from fxfuse.patterns import nodes

SPLIT_ERROR = 2**-19  # the relative error that a float32 product may have
FEW = 64  # with fewer elements, eager's error may be small by luck


@dataclass(frozen=True)
class Target:
    device: str
    options: dict

    def compile(self, function, dynamic=None, **options):
        """Fuses as the backend does, and runs the graphs without Inductor. Returns the function and its tracer."""
        # Inductor would time each odd matmul to decide on padding it, and might decide differently in each run.
        tracer = Tracer({"shape_padding": False, **self.options, **options})
        return torch.compile(function, backend=tracer, dynamic=dynamic, fullgraph=True), tracer

    def compile_with_inductor(self, function, options=None, **kwargs):
        return torch.compile(function, backend=backend, options={**self.options, **(options or {})}, **kwargs)

    def place(self, *things):
        """Moves modules and tensors to the device. Tensors keep their strides and their offset."""
        return [_converted(thing, lambda storage: storage.to(self.device)) for thing in things]

    def run(self, function, *inputs, **options):
        """The fused result, where every matmul is fused."""
        compiled, tracer = self.compile(function, **options)
        result = compiled(*self.place(*inputs))
        assert_fused(tracer.report)
        return result

    def check(self, function, *inputs, train=False, whole=True, **options):
        """Holds the fused results, and with `train` the gradients, to the numerics test. Returns the tracer.

        With `whole`, it also asserts that every matmul is fused, and in inference that nothing is left but views.
        """
        function, *inputs = self.place(function, *inputs)
        fused = copy.deepcopy(function)
        compiled, tracer = self.compile(fused, **options)
        compare(function, compiled, inputs, train=train, owner=fused)
        if whole:
            assert_fused(tracer.report)
            assert train or not leftovers(tracer), f"{leftovers(tracer)} stayed outside\n{tracer.report}"
        return tracer


CPU = Target("cpu", {"executor": "reference", "force": True})


def assert_fused(report):
    assert report.regions and all(region.fused for region in report.regions), report


def leftovers(tracer):
    """The operators that follow a region and are neither regions, views nor updates of a buffer."""
    names = []
    for gm in tracer.graphs:
        after = set()
        for node in gm.graph.nodes:
            ours = nodes.name(node).startswith("fxfuse.")
            if ours or after.intersection(node.all_input_nodes):
                after.add(node)
                idle = nodes.is_view(node) or nodes.is_item(node) or nodes.mutates(node) or node.op == "output"
                names += [] if ours or idle else [nodes.name(node)]
    return names


def compare(function, compiled, inputs, train=False, owner=None):
    """`compiled` against `function`, in its own dtype and in float64. `owner` holds `compiled`'s parameters."""
    got = _results(compiled, owner or function, inputs, train)
    eager = _results(model := copy.deepcopy(function), model, inputs, train)
    exact = _in_float64(function, inputs, train, noise=0)
    narrowest = max(
        torch.finfo(x.dtype).eps for x in (*inputs, *eager) if isinstance(x, Tensor) and x.is_floating_point()
    )
    assert len(got) == len(eager)
    noisy = {}
    for i, (ours, theirs, truth) in enumerate(zip(got, eager, exact, strict=True)):
        # The allowance is what an error of this size in the product does to the result.
        few = ours.numel() < FEW
        noise = SPLIT_ERROR if narrowest < SPLIT_ERROR else narrowest if few else 0
        if noise and (noise, few) not in noisy:
            noisy[noise, few] = [_in_float64(function, inputs, train, noise, seed) for seed in range(4 if few else 1)]
        errors = (relative_error(run[i], truth) for run in noisy.get((noise, few), ()) if truth.is_floating_point())
        try:
            check_numerics(ours, theirs, truth, allowance=max(errors, default=0))
        except AssertionError as error:
            raise AssertionError(f"result {i}: {error}") from None


def _in_float64(function, inputs, train, noise, seed=0):
    generator = torch.Generator().manual_seed(seed)

    def widen(storage):
        if not storage.is_floating_point():
            return storage.clone()
        return storage.double() * (1 + noise * torch.randn(storage.shape, generator=generator).double()).to(
            storage.device
        )

    model, *inputs = (_converted(thing, widen) for thing in (function, *inputs))
    with _StayInFloat64(), WideExperts():
        return _results(model, model, inputs, train)


class _StayInFloat64(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function in (Tensor.float, Tensor.half, Tensor.bfloat16):
            return args[0].double()
        return function(*args, **(kwargs or {}))


def _results(function, owner, inputs, train):
    """The outputs, then the module's buffers, then with `train` the gradients of a fixed weighted sum."""
    inputs = [_converted(x, torch.clone) for x in inputs]
    leaves = [x.requires_grad_() for x in inputs if train and isinstance(x, Tensor) and x.is_floating_point()]
    module = owner if isinstance(owner, nn.Module) else nn.Module()
    with torch.set_grad_enabled(train):
        outputs = tree_leaves(function(*inputs))
    results = [*outputs, *module.buffers()]
    if train:
        outputs = [output for output in outputs if output.requires_grad]
        generator = torch.Generator().manual_seed(0)
        weights = [(torch.randint(1, 17, y.shape, generator=generator) / 8 - 0.75).to(y) for y in outputs]
        results += torch.autograd.grad(outputs, [*leaves, *module.parameters()], weights, materialize_grads=True)
    return [result.detach() for result in results]


def _converted(thing, convert):
    if isinstance(thing, nn.Module):
        return copy.deepcopy(thing)._apply(convert)
    if not isinstance(thing, Tensor):
        return thing
    storage = thing.detach().as_strided((thing.untyped_storage().nbytes() // thing.itemsize,), (1,), 0)
    moved = convert(storage).as_strided(thing.shape, thing.stride(), thing.storage_offset())
    return moved.detach().requires_grad_(thing.requires_grad)
