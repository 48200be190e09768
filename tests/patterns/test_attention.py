"""An attention mask that repeats along its last axis is dropped or made contiguous; no other is touched."""

import pytest
import torch
import torch.nn.functional as F

from fxfuse.passes import attention
from fxfuse.passes.attention import mend_masks


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(attention, "_needs_dense_rows", lambda result: True)


def mended_code(model, *inputs):
    def backend(gm, inputs):
        mend_masks(gm.graph)
        gm.recompile()
        codes.append(gm.code)
        return gm

    codes = []
    assert torch.equal(torch.compile(model, backend=backend)(*inputs), model(*inputs))
    return codes[0]


@pytest.mark.parametrize(("shape", "copies"), [((1, 1, 8, 1), 2), ((1, 1, 1, 8), 0)])
def test_only_a_repeated_mask_is_copied(as_on_a_gpu, shape, copies):
    def model(q, mask):
        mask = mask.expand(2, 1, 8, 8)
        return F.scaled_dot_product_attention(F.scaled_dot_product_attention(q, q, q, mask), q, q, attn_mask=mask)

    assert mended_code(model, torch.randn(2, 2, 8, 4), torch.randn(shape)).count(".contiguous()") == copies


@pytest.mark.parametrize(("shift", "edit", "dropped"), [(0, False, True), (-2, False, False), (0, True, False)])
def test_only_a_mask_that_hides_nothing_is_dropped(shift, edit, dropped):
    def model(q):
        positions = torch.arange(8) + shift
        if edit:
            positions[:3].sub_(5)
        mask = (positions[None, None, :, None] >= 0).expand(2, -1, 8, 8)
        return F.scaled_dot_product_attention(q, q, q, attn_mask=mask)

    assert ("attn_mask = None" in mended_code(model, torch.randn(2, 2, 8, 4))) == dropped


def test_a_mask_that_is_written_to_between_two_calls_is_read_again(as_on_a_gpu):
    def model(q):
        bias = torch.zeros(1, 1, 8, 1)
        mask = bias.expand(2, 2, 8, 8)
        first = F.scaled_dot_product_attention(q, q, q, mask)
        bias[:, :, 4:] = -torch.inf
        return F.scaled_dot_product_attention(first, first, first, mask)

    assert ".contiguous()" in mended_code(model, torch.randn(2, 2, 8, 4))


def masks_seen(target, dtype, shape):
    """The shape and last stride of the mask that attention gets for one that is expanded from `shape`."""

    def model(q, mask):
        return F.scaled_dot_product_attention(q, q, q, mask.expand(2, 3, 16, 16))

    class Watcher(torch.fx.Interpreter):
        def call_function(self, function, args, kwargs):
            if function is F.scaled_dot_product_attention:
                seen.append((args[3].shape, args[3].stride(-1)))
            return super().call_function(function, args, kwargs)

    def backend(gm, inputs):
        mend_masks(gm.graph)
        return Watcher(gm).run

    seen, inputs = [], target.place(torch.randn(2, 3, 16, 8, dtype=dtype), torch.randn(shape, dtype=dtype))
    torch.testing.assert_close(torch.compile(model, backend=backend)(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    return seen


@pytest.mark.parametrize("shape", [(2, 1, 16, 1), (1, 3, 1, 1)])
def test_only_the_last_axis_is_written_out(target, as_on_a_gpu, shape):
    assert masks_seen(target, torch.float32, shape) == [((*shape[:-1], 16), 1)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_mask_is_copied_only_where_a_faster_kernel_needs_that(target, dtype):
    ((_, stride),) = masks_seen(target, dtype, (2, 1, 16, 1))
    assert stride == (target.device == "cuda" and dtype == torch.float32)
