"""One training step of a small language model under each of torch.distributed's wrappers."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from fxfuse.debug.numerics import check_numerics, split_allowance
from fxfuse.explainer import Tracer

TOKENS, WIDTH, HIDDEN, VOCABULARY = 96, 32, 80, 8202


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(WIDTH, VOCABULARY)

    def forward(self, x, labels):
        return F.cross_entropy(self.head(self.block(x)), labels)


def ddp(model, mesh, tracer):
    """The head fills a bucket, so Dynamo cuts the graph before it, as it cuts a large model's."""
    return torch.compile(nn.parallel.DistributedDataParallel(model, bucket_cap_mb=1), backend=tracer)


def fsdp(model, mesh, tracer):
    fully_shard(model.block, mesh=mesh)
    return torch.compile(fully_shard(model, mesh=mesh), backend=tracer)


def tensor_parallel(model, mesh, tracer):
    plan = {
        "block.up": ColwiseParallel(),
        "block.down": RowwiseParallel(),
        "head": ColwiseParallel(output_layouts=Replicate()),
    }
    return torch.compile(parallelize_module(model, mesh, plan), backend=tracer, fullgraph=True)


def gradient(model, forward, *inputs):
    forward(*inputs).backward()
    parts = [x.grad.full_tensor() if isinstance(x.grad, DTensor) else x.grad for x in model.parameters()]
    model.zero_grad()
    return torch.cat([part.flatten() for part in parts])


def check(wrap, device, options):
    """Holds this rank's gradients against those of one process with the whole batch. Returns the fused ops."""
    torch.manual_seed(0)
    torch.compiler.reset()
    model, x, labels = Model().to(device), torch.randn(TOKENS, WIDTH).to(device), torch.randint(VOCABULARY, (TOKENS,))
    labels, wide = labels.to(device), copy.deepcopy(model).double()

    def exact():
        return gradient(wide, wide, x.double(), labels)

    eager, tracer = gradient(model, model, x, labels), Tracer({"shape_padding": False, **options})
    compiled = wrap(model, init_device_mesh(device, (dist.get_world_size(),)), tracer)
    batch = [x, labels]
    if wrap is not tensor_parallel:
        batch = [tensor.chunk(dist.get_world_size())[dist.get_rank()] for tensor in batch]
    check_numerics(gradient(model, compiled, *batch), eager, exact(), allowance=split_allowance(exact))
    return {op for region in tracer.report.regions if region.fused for op in region.ops}
