"""An attention mask that repeats along its last axis is made contiguous; no other is touched."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse.patterns.attention import make_masks_contiguous


@pytest.mark.parametrize(("shape", "copies"), [((1, 1, 8, 1), 1), ((1, 1, 1, 8), 0)])
def test_only_a_repeated_mask_is_copied_and_only_once(shape, copies):
    def model(q, mask):
        mask = mask.expand(2, 1, 8, 8)
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, q, q, mask), q, q, attn_mask=mask)

    def backend(gm, inputs):
        make_masks_contiguous(gm.graph)
        gm.recompile()
        codes.append(gm.code)
        return gm

    codes, inputs = [], (torch.randn(2, 2, 8, 4), torch.randn(shape))
    assert torch.equal(torch.compile(model, backend=backend)(*inputs), model(*inputs))
    assert codes[0].count(".contiguous()") == copies
