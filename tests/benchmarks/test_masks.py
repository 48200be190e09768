import torch
import torch.nn.functional as F
from torch._inductor.utils import run_and_get_code

from benchmarks.masks import MASKS_ALONE
from fxfuse.backend import backend


def test_the_contender_drops_a_causal_mask_and_fuses_nothing(monkeypatch):
    def model(x, weight):
        q = F.gelu(x @ weight)
        return F.scaled_dot_product_attention(q, q, q, torch.ones(8, 8, dtype=torch.bool).tril())

    monkeypatch.setenv("FXFUSE_EXECUTOR", "reference")  # the backend would now fuse, even on the CPU
    inputs = torch.randn(2, 2, 8, 16), torch.randn(16, 16)
    got, (code,) = run_and_get_code(torch.compile(model, backend=backend, options=MASKS_ALONE), *inputs)
    torch.testing.assert_close(got, model(*inputs))
    assert "0.0, True" in code and "program split" not in code
