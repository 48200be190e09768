"""Calls of the op itself."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fxfuse.backend import backend
from fxfuse.debug.verify import fault_in
from fxfuse.failure import FxfuseWarning
from fxfuse.ir import reference
from fxfuse.runtime import op
from tests.kernels.harness import Case

pytestmark = pytest.mark.gpu


def call_of(name, shape):
    case = Case(name, torch.bfloat16, shape)
    program, inputs = case.build("cuda", exact=False)
    text = str(program)
    return (lambda: op.fused(inputs, case.sizes, text)), program, inputs


def test_ten_thousand_calls_on_two_streams_give_the_same_bits_and_hold_no_memory():
    call, _, _ = call_of("batch_norm_softmax", (300, 264, 1000))
    wanted, streams = call()[0], [torch.cuda.Stream(), torch.cuda.Stream()]
    wrong = [torch.zeros((), dtype=torch.bool, device="cuda") for _ in streams]
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    for turn in range(10_000):
        with torch.cuda.stream(streams[turn % 2]):
            wrong[turn % 2] |= (call()[0] != wanted).any()
    torch.cuda.synchronize()
    assert not any(wrong)
    assert torch.cuda.memory_allocated() == before


def test_a_call_does_not_wait_for_the_device():
    call, _, _ = call_of("cross_entropy", (300, 264, 1000))
    call()
    torch.cuda._sleep(10**9)
    call()
    assert not torch.cuda.current_stream().query()


def test_a_tensor_that_belies_the_program_is_an_error():
    call, _, inputs = call_of("gelu", (64, 64, 64))
    inputs[2] = inputs[2][:, :32]
    with pytest.raises(ValueError, match=r"input 2 is .* and must be"):
        call()


def test_kernels_that_fail_at_a_new_size_leave_a_right_result_and_one_warning(monkeypatch):
    from fxfuse.runtime import executor

    monkeypatch.setattr(executor, "plan", lambda *_: 1 / 0)
    call, program, inputs = call_of("gelu", (65, 72, 88))
    with pytest.warns(FxfuseWarning, match="division by zero") as caught:
        results = [call()[0], call()[0]]
    assert len(caught) == 1
    assert all(torch.equal(result, reference.run(program, inputs, (65, 88))[0]) for result in results)


def test_max_autotune_times_once_and_keeps_its_choice_on_disk(monkeypatch, tmp_path):
    from fxfuse.runtime import executor, tuning

    monkeypatch.setenv("FXFUSE_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("FXFUSE_FORCE", "1")
    timed, device_times = [], tuning.device_times
    monkeypatch.setattr(tuning, "device_times", lambda calls, s: timed.append(calls) or device_times(calls, s))
    layer, x = torch.nn.Linear(256, 512).cuda().bfloat16(), torch.randn(300, 256).cuda().bfloat16()
    compiled = torch.compile(lambda x: layer(x).relu(), backend=backend, mode="max-autotune")
    with torch.no_grad():
        for _ in range(3):  # a warm-up, a capture and a replay
            torch.testing.assert_close(compiled(x), layer(x).relu())
            executor._runners.clear()
    assert len(timed) == 1 and len(timed[0]) > 1


def test_a_call_in_a_green_context_is_in_order_with_the_callers_kernels():
    from torch.cuda import green_contexts

    if not green_contexts.SUPPORTED:
        pytest.skip("this PyTorch has no green contexts")
    call, _, inputs = call_of("gelu", (300, 264, 1000))
    (wanted,), left = call(), inputs[0].clone()
    inputs[0].zero_()
    torch.cuda.synchronize()
    green = green_contexts.GreenContext.create(num_sms=64, device_id=0)
    green.set_context()
    try:
        call()  # loading a kernel may wait for the device, which would hide a race
        torch.cuda._sleep(10**8)
        inputs[0].copy_(left)
        (got,) = call()
        torch.cuda.synchronize()
    finally:
        green.pop_context()
    assert torch.equal(got, wanted) and torch.equal(call()[0], wanted)


def test_a_new_thread_needs_no_context():
    call, _, _ = call_of("gelu", (300, 264, 1000))
    (wanted,) = call()
    with ThreadPoolExecutor(1) as pool:
        assert torch.equal(pool.submit(call).result()[0], wanted)


def test_results_are_right_beside_a_carve_out():
    call, program, inputs = call_of("softmax", (4096, 264, 1000))
    torch._C._set_sm_carveout_experimental(30)
    try:
        outputs = call()
    finally:
        torch._C._set_sm_carveout_experimental(None)
    assert fault_in(program, inputs, (4096, 1000), outputs) is None
