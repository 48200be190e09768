"""DDP, FSDP2, and tensor and expert parallelism give the right gradients, with the regions fused."""

import datetime
import json
import os
import subprocess
import sys
import warnings

import pytest
import torch
import torch.distributed as dist

from fxfuse.failure import FxfuseWarning
from tests.distributed import experts, wrappers
from tests.support import overheads

RANKS = 2
MLP, HEAD = {"gelu", "gelu_slope"}, {"sumexp"}
# Each with its value of `memory`, and ops that must be fused. Sharded logits are gathered before their loss.
CASES = {
    "ddp": (wrappers.ddp, "default", MLP | HEAD),
    "fsdp": (wrappers.fsdp, "default", MLP | HEAD),
    "fsdp-low-memory": (wrappers.fsdp, "low", MLP | HEAD),
    "tensor-parallel": (wrappers.tensor_parallel, "default", MLP),
}
EXPERTS = ("experts-fsdp", "expert-parallel")


def run_rank(rank, folder):
    warnings.simplefilter("error", FxfuseWarning)
    torch.set_num_threads(1)
    overheads.cut()
    meeting = {"init_method": f"file://{folder}/store", "timeout": datetime.timedelta(minutes=3)}
    dist.init_process_group("gloo", rank=rank, world_size=RANKS, **meeting)
    options = {"executor": "reference", "force": True}
    fused = {
        name: wrappers.check(wrap, "cpu", options | {"memory": memory}) for name, (wrap, memory, _) in CASES.items()
    }
    fused |= {name: experts.check(name == "expert-parallel", options) for name in EXPERTS}
    dist.barrier()
    dist.destroy_process_group()
    print(json.dumps({name: sorted(ops) for name, ops in fused.items()}))


def test_two_gloo_ranks(tmp_path, pytestconfig):
    """All the cases share one pair of processes, which take longer to start than to run them."""
    loopback = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    logs = [tmp_path / f"rank{rank}.log" for rank in range(RANKS)]
    ranks = []
    try:
        for rank, log in enumerate(logs):
            script = f"from tests.distributed.test_ranks import run_rank; run_rank({rank}, {str(tmp_path)!r})"
            with log.open("w") as errors:
                details = {"cwd": pytestconfig.rootpath, "env": loopback, "stdout": subprocess.PIPE, "stderr": errors}
                ranks.append(subprocess.Popen([sys.executable, "-c", script], **details))
        outputs = [process.communicate(timeout=600)[0] for process in ranks]
    finally:
        for process in ranks:
            process.kill()
    assert [process.returncode for process in ranks] == [0] * RANKS, "\n".join(log.read_text() for log in logs)
    for output in outputs:
        fused = json.loads(output.splitlines()[-1])
        assert all(wanted <= set(fused[name]) for name, (*_, wanted) in CASES.items()), fused
        assert all({"forward SwiGLU", "backward SwiGLU"} <= set(fused[name]) for name in EXPERTS), fused
        assert "forward tanh" in fused["expert-parallel"]  # it runs up to the collective


@pytest.fixture(scope="module")
def one_nccl_rank():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("NCCL_SOCKET_IFNAME", "lo")
        torch.cuda.set_device(0)
        dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
        yield
        dist.destroy_process_group()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["ddp", "fsdp", "fsdp-low-memory"])
def test_one_nccl_rank(one_nccl_rank, name):
    wrap, memory, wanted = CASES[name]
    assert wanted <= wrappers.check(wrap, "cuda", {"force": True, "memory": memory})
