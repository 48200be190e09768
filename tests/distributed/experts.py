"""One training step of a layer of experts, sharded by FSDP2 or spread over the ranks."""

import copy

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed._functional_collectives import all_to_all_single_autograd
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from benchmarks.cases.experts import Experts
from fxfuse.debug.numerics import relative_error
from fxfuse.explainer import Tracer
from tests.distributed.wrappers import gradient

TOKENS, WIDTH, HIDDEN, EXPERTS = 24, 32, 48, 4


class Parallel(Experts):
    """These are one rank's experts. Every token is sent to each expert of each rank."""

    def forward(self, x):
        ranks, group = dist.get_world_size(), dist.group.WORLD
        received = all_to_all_single_autograd(x.repeat(ranks * EXPERTS, 1), None, None, group)
        rows = received.view(ranks, EXPERTS, TOKENS, WIDTH).transpose(0, 1).reshape(-1, WIDTH)
        ends = torch.arange(1, EXPERTS + 1, dtype=torch.int32) * ranks * TOKENS
        gate, up = (torch._grouped_mm(rows, weight.mT, ends) for weight in (self.gate, self.up))
        results = torch._grouped_mm(F.silu(gate) * up, self.down.mT, ends).tanh()
        sent = results.view(EXPERTS, ranks, TOKENS, WIDTH).transpose(0, 1).reshape(-1, WIDTH)
        returned = all_to_all_single_autograd(sent, None, None, group).view(-1, EXPERTS, TOKENS, WIDTH).sum(0)
        return (returned * self.router(x).softmax(-1).T[..., None]).sum(0)


def check(parallel, options):
    """Holds the gradients against eager's under the same sharding. Returns the sites that experts' regions have."""
    torch.manual_seed(dist.get_rank() * parallel)
    torch.compiler.reset()
    eager = (Parallel if parallel else Experts)(EXPERTS, WIDTH, HIDDEN, k=EXPERTS).bfloat16()
    ours, tracer = copy.deepcopy(eager), Tracer(options)
    for model in () if parallel else (eager, ours):
        fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    x = torch.randn(TOKENS, WIDTH).bfloat16().roll(dist.get_rank(), 1).requires_grad_()
    compiled = torch.compile(ours, backend=tracer, fullgraph=parallel)
    got = gradient(ours, lambda: compiled(x).float().square().sum())
    assert relative_error(got, gradient(eager, lambda: eager(x).float().square().sum())) < 2**-6
    return {f"{region.graph} {region.site}" for region in tracer.report.regions if region.experts and region.fused}
