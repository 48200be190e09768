"""`fxfuse.compile` on plain modules."""

import collections
import copy
import dataclasses
import functools
import gc
import inspect
import pickle
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch._inductor.utils import run_and_get_code
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import fxfuse
from fxfuse.in_place import compiler

OPTIONS = {"executor": "reference", "force": True}
close = functools.partial(assert_close, atol=1e-4, rtol=1e-4)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Linear(16, 32)

    def forward(self, x, scale: float = 2.0):
        return self.up(x).relu() * scale


class Tagger(nn.Module):
    """A frozen embedding under a checkpointed layer, as in a LoRA fine-tune."""

    def __init__(self, output=dict, reentrant=False, breaks=False):
        super().__init__()
        self.embed, self.layer, self.head = nn.Embedding(99, 16).requires_grad_(False), Layer(), nn.Linear(32, 99)
        self.output, self.reentrant, self.breaks = output, reentrant, breaks

    def block(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
        return self.layer(x)

    def forward(self, ids, labels=None):
        logits = self.head(checkpoint(self.block, self.embed(ids), use_reentrant=self.reentrant))
        return self.output(loss=None if labels is None else F.cross_entropy(logits, labels), logits=logits)


def require_grad(module, inputs, output):
    output.requires_grad_(True)


def gradients(model, ids):
    model.zero_grad()
    output = model(ids, labels=ids)
    output["loss"].backward()
    return [output["loss"].detach().clone(), *(x.grad.clone() for x in model.parameters() if x.requires_grad)]


@pytest.fixture
def x():
    with torch.no_grad():
        yield torch.randn(8, 16)


def test_the_module_stays_as_it_was(graphs, x):
    model = Layer()
    expected, keys, signature = model(x), list(model.state_dict()), inspect.signature(model.forward)
    assert fxfuse.compile(model, options=OPTIONS) is model and type(model) is Layer
    assert list(model.state_dict()) == keys and inspect.signature(model.forward) == signature
    for call in (model.forward, model, model):
        close(call(x), expected)
    assert graphs.count == 1 and graphs.fused("inference", "relu")


@pytest.mark.parametrize("forward", ["class", "method", "partial"])
def test_copies_and_pickles_are_plain_modules(graphs, x, forward):
    model = Layer()
    if forward != "class":
        model.forward = model.forward if forward == "method" else functools.partial(Layer.forward, model, scale=3.0)
    expected, names, signature = model(x), set(vars(model)), inspect.signature(model.forward)
    close(fxfuse.compile(model, options=OPTIONS)(x), expected)
    assert inspect.signature(model.forward) == signature and b"fxfuse" not in pickle.dumps(model)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model))]
    model.up.weight.zero_()
    for other in copies:
        assert set(vars(other)) == names and torch.equal(other(x), expected)


def test_a_module_with_its_own_way_to_pickle(x):
    model = torch.fx.symbolic_trace(nn.Sequential(nn.Linear(16, 32), nn.ReLU()))
    expected = model(x)
    assert torch.equal(pickle.loads(pickle.dumps(fxfuse.compile(model)))(x), expected)


def test_data_parallel_replicas_run_their_own_weights():
    model = fxfuse.compile(Layer())
    with pytest.warns(fxfuse.FxfuseWarning, match="DataParallel"):
        replica = model._replicate_for_data_parallel()
    assert replica.forward.__self__ is replica


def test_a_compiled_module_is_freed(graphs, x):
    model = fxfuse.compile(Layer(), options=OPTIONS)
    model(x)
    weight = weakref.ref(model.up.weight)
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("wrapped", [False, True])
def test_a_second_call_replaces_the_first(graphs, wrapped):
    model, ids = Tagger(), torch.randint(99, (8,))
    first = fxfuse.compile(model, options={"fp32": "native"}, loss_only=True).forward
    if wrapped:
        model.forward = lambda *args, **kwargs: first(*args, **kwargs)
    with torch.no_grad():
        assert fxfuse.compile(model, options=OPTIONS)(ids, ids)["logits"] is not None
    assert graphs.count == 1 and "fp32" not in graphs.options


def test_models_do_not_share_a_limit_on_recompiles(graphs, x):
    with torch._dynamo.config.patch(recompile_limit=1):
        for _ in range(2):
            fxfuse.compile(Layer(), options=OPTIONS)(x)
    assert graphs.count == 2


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ({"options": {"memroy": "low"}}, "Did you mean 'memory'"),
        ({"options": {"memory": "lo"}}, "must be 'default' or 'low'"),
        ({"options": {"max_autotune": "yes"}}, "max_autotune"),
        ({"mode": "fast"}, "mode=fast"),
        ({"dynamic": "yes"}, "dynamic must be"),
        ({"loss_only": "no"}, "loss_only must be"),
    ],
)
def test_a_wrong_option_fails_at_once(wrong, message):
    model = Layer()
    with pytest.raises((ValueError, RuntimeError), match=message):
        fxfuse.compile(model, **wrong)
    assert "forward" not in vars(model)


def test_only_a_module_is_taken():
    for wrong in (torch.relu, torch.compile(Layer(), backend="eager")):
        with pytest.raises(TypeError, match="expected"):
            fxfuse.compile(wrong)


def test_bad_input_gets_eagers_error(graphs, x):
    with pytest.raises(RuntimeError, match=r"^(addmm: )?mat1 and mat2 shapes cannot be multiplied"):
        fxfuse.compile(Layer(), options=OPTIONS)(x.T)


def test_mode_and_options_together_on_inductor(monkeypatch, x):
    seen, real = {}, compiler.config.settings
    monkeypatch.setattr(compiler.config, "settings", lambda *given: seen.update(real(*given)) or real(*given))
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU())
    expected = model(x)
    fxfuse.compile(model, mode="reduce-overhead", options=OPTIONS | {"fx_graph_cache": False}, dynamic=False)
    got, (code,) = run_and_get_code(model, x)
    close(got, expected)
    assert "program split" in code and seen["triton.cudagraphs"] and not seen["fx_graph_cache"]


def test_dynamos_settings_change_only_for_our_calls(graphs, x):
    def settings():
        config = torch._dynamo.config
        return config.skip_fwd_side_effects_in_bwd_under_checkpoint, set(config.ignore_logging_functions)

    before, seen = settings(), []
    fxfuse.compile(Layer(), options=OPTIONS)(x)
    torch.compile(Layer(), backend=lambda gm, _: seen.append(settings()) or gm)(x)
    assert seen == [before] == [settings()]


def test_a_hook_that_is_added_later_runs(graphs, x):
    model = fxfuse.compile(Layer(), options=OPTIONS)
    assert model(x).any()
    model.up.register_forward_hook(lambda module, inputs, output: output * 0)
    assert not model(x).any()


@dataclasses.dataclass
class Output:
    loss: object
    logits: object


@pytest.mark.parametrize("output", [Output, collections.namedtuple("Pair", "loss logits")])
def test_loss_only_needs_training_mode_and_labels(graphs, output):
    model, ids = fxfuse.compile(Tagger(output), options=OPTIONS, loss_only=True), torch.randint(99, (8,))
    with torch.no_grad():
        trained = model(ids, ids)
        assert type(trained) is output and trained.logits is None and graphs.count == 1
        assert model(ids).logits is not None
        close(F.cross_entropy(model.eval()(ids, labels=ids).logits, ids), trained.loss)


def test_a_hooked_embedding_and_a_head_in_low_memory(target, graphs):
    check_training(target)
    assert graphs.count == 1 and 'memory="low"' in graphs.fused("forward", "sumexp")[0].reason


@pytest.mark.gpu
@pytest.mark.parametrize("mode", [None, "reduce-overhead"])
@pytest.mark.parametrize("target", ["gpu"], indirect=True)
def test_training_on_inductor(target, mode):
    skips = torch._dynamo.utils.counters["inductor"]["cudagraph_skips"]
    check_training(target, mode)
    assert torch._dynamo.utils.counters["inductor"]["cudagraph_skips"] == skips


def check_training(target, mode=None):
    model, ids = target.place(Tagger(), torch.randint(99, (300,)))
    expected = gradients(model, ids)
    fxfuse.compile(model, mode=mode, options=target.options | {"memory": "low"}, loss_only=True)
    handle = model.embed.register_forward_hook(require_grad)
    for _ in range(3):  # CUDA graphs warm up, record and replay
        close(gradients(model, ids), expected)
    assert model.embed(ids).requires_grad and [*copy.deepcopy(model).embed._forward_hooks.values()] == [require_grad]
    handle.remove()
    assert not model.embed(ids).requires_grad


@pytest.mark.parametrize("late", [False, True])
def test_eager_matmuls_give_one_warning_that_names_the_break(graphs, late):
    model, ids = Tagger(reentrant=True, breaks=not late), torch.randint(99, (8,))
    model.embed.register_forward_hook(require_grad)  # without it, the eager checkpoint would give no gradients
    expected = gradients(model, ids)
    fxfuse.compile(model, options=OPTIONS)
    if late:
        close(gradients(model, ids), expected)
        model.breaks = True
    with pytest.warns(fxfuse.FxfuseWarning, match=r"ran eagerly.*test_module.py:\d+ .*graph.break") as caught:
        for _ in range(3 if late else 1):
            close(gradients(model, ids), expected)
    assert [warning.category for warning in caught].count(fxfuse.FxfuseWarning) == 1


def test_a_break_that_leaves_no_matmul_out_gives_no_warning(graphs, x):
    class Broken(Layer):
        def forward(self, x):
            y = self.up(x).relu()
            torch._dynamo.graph_break()
            return y @ self.up.weight

    model = fxfuse.compile(Broken(), options=OPTIONS | {"force": False, "fp32": "native"})
    for _ in range(3):
        model(x)
    assert graphs.count == 2


def test_explain_sees_the_graph_that_runs():
    model, ids = fxfuse.compile(Tagger(), loss_only=True), torch.randint(99, (8,))
    model.embed.register_forward_hook(require_grad)
    report = fxfuse.explain(model, options=OPTIONS)(ids, ids)
    assert report.regions and not report.graph_breaks


def test_under_torch_compile_the_low_memory_warning_points_to_the_break():
    model, ids = Tagger(), torch.randint(99, (8,))
    model.embed.register_forward_hook(require_grad)
    explained = fxfuse.explain(lambda: model(ids, ids)["loss"], options=OPTIONS | {"memory": "low"})
    with pytest.warns(fxfuse.FxfuseWarning, match="only the loss, a graph break is the cause"):
        assert "requires_grad" in str(explained().graph_breaks)
